"""The stock PyTorch optimizer that comes closest to a rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from portproof.checks.updates.optimizers import StandIn
from portproof.checks.updates.rules import NOTHING_AROUND, Rule, moves_of
from portproof.checks.updates.sides import number


def in_pytorch_form(rule: Rule) -> Rule:
    """With the differences taken out for which PyTorch has no setting."""
    stock = replace(rule, eps_at="torch", rate_in_velocity=False)
    if rule.family == "RMSprop":
        stock = replace(stock, accumulator=0.0)
    if rule.eps_at != "root":
        return stock
    if rule.family != "Adagrad":
        return replace(stock, eps=rule.eps**0.5)
    # Under the root, Adagrad's epsilon is only a head start for the accumulator.
    negligible = rule.eps < 1e-4 * rule.accumulator
    return stock if negligible else replace(stock, accumulator=rule.accumulator + rule.eps, eps=0.0)


def argument(rule: Rule, field: str, rate: float) -> tuple[str, Any]:
    """PyTorch's name and value for one of a rule's fields."""
    if field == "gain":
        return "lr", rate * rule.gain
    if field in ("momentum", "rho") and rule.family in ("Adam", "Adamax", "NAdam"):
        return "betas", (rule.momentum, rule.rho)
    names = {"rho": "alpha" if rule.family == "RMSprop" else "rho", "accumulator": "initial_accumulator_value"}
    return names.get(field, field), getattr(rule, field)


def spelled(name: str, value: Any) -> str:
    if isinstance(value, tuple):
        return f"{name}=({', '.join(map(number, value))})"
    return f"{name}={value if isinstance(value, bool) else number(value)}"


@dataclass(frozen=True)
class Constructor:
    kind: str
    arguments: dict[str, Any]
    decay_by_hand: float  # most of PyTorch's optimizers have no decoupled decay
    rule: Rule

    @classmethod
    def closest(cls, wanted: Rule, rate: float) -> Constructor:
        rule = in_pytorch_form(wanted)
        fields = {
            "SGD": ("momentum", "dampening", "nesterov"),
            "Adam": ("rho", "eps", "amsgrad"),
            "RMSprop": ("rho", "eps", "momentum", "centered"),
            "Adagrad": ("lr_decay", "accumulator", "eps"),
            "Adadelta": ("rho", "eps"),
            "Adamax": ("rho", "eps"),
            "NAdam": ("rho", "eps", "momentum_decay"),
        }[rule.family]
        stated = [field for field in ("gain", *fields) if getattr(rule, field) or field in ("eps", "rho")]
        arguments = dict(argument(rule, field, rate) for field in stated)
        kind: str = rule.family
        decay = rule.decay / rule.gain
        if rule.family == "SGD" and not rule.momentum:
            l2, decay = rule.l2 + decay, 0.0
        else:
            l2 = rule.l2
        if l2:
            arguments["weight_decay"] = l2
        elif decay and rule.family == "Adam":
            kind, arguments["weight_decay"], decay = "AdamW", decay, 0.0
        elif decay and rule.family == "NAdam":
            arguments.update(weight_decay=decay, decoupled_weight_decay=True)
            decay = 0.0
        return cls(kind, arguments, decay, rule)

    @property
    def text(self) -> str:
        arguments = ", ".join(spelled(name, value) for name, value in self.arguments.items())
        call = f"torch.optim.{self.kind}(params, {arguments})"
        if not self.decay_by_hand:
            return call
        shrink = f'p.mul_(1 - group["lr"] * {number(self.decay_by_hand)})'
        return f"{call}, with {shrink} under torch.no_grad() before each step"

    def error(self, rates: Sequence[float]) -> float:
        """Build the real optimizer, and hold it to the rule that it should follow."""
        optimizer = getattr(torch.optim, self.kind)([torch.nn.Parameter(torch.zeros(1))], **self.arguments)
        around = NOTHING_AROUND | {"decay": self.decay_by_hand}
        response = StandIn(optimizer, optimizer.param_groups[0]).response([r * self.rule.gain for r in rates], around)
        return response.gap(moves_of(self.rule, rates))
