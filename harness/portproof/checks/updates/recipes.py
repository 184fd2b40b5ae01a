"""The PyTorch optimizer for a rule: the closest stock one, or a short class that matches it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from portproof.checks.updates.rules import Response, UpdateRule
from portproof.checks.updates.sides import number
from portproof.checks.updates.stub import Stub
from portproof_shared.training_probes import NOTHING_AROUND

_ARGUMENTS = {
    "SGD": ("momentum", "dampening", "nesterov"),
    "Adam": ("rho", "eps", "amsgrad"),
    "RMSprop": ("rho", "eps", "momentum", "centered"),
    "Adagrad": ("lr_decay", "accumulator", "eps"),
    "Adadelta": ("rho", "eps"),
    "Adamax": ("rho", "eps"),
    "NAdam": ("rho", "eps", "momentum_decay"),
}
_ADAM = """\
class TensorFlow{kind}(torch.optim.{kind}):
    def step(self, closure=None):  # as in TensorFlow, epsilon is added before the bias correction
        for group in self.param_groups:
            count = group["updates"] = group.get("updates", 0) + 1
            group["eps"] = group.setdefault("epsilon", group["eps"]) / (1 - group["betas"][1] ** count) ** 0.5
        return super().step(closure)"""
_BY_ELEMENT = """\
class TensorFlow{kind}(torch.optim.{kind}):
    def step(self):  # the reference's rule, for which PyTorch has no setting
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):"""


def in_pytorch_form(rule: UpdateRule) -> UpdateRule:
    """With the differences taken out for which PyTorch has no setting."""
    stock = replace(rule, eps_at="torch", rate_in_velocity=False, corrects_bias=True, skips_rows=False)
    if rule.family == "RMSprop":
        stock = replace(stock, accumulator=0.0)
    if rule.eps_at != "root":
        return stock
    if rule.family != "Adagrad":
        return replace(stock, eps=rule.eps**0.5)
    # Under the root, Adagrad's epsilon is only a head start for the accumulator.
    negligible = rule.eps < 1e-4 * rule.accumulator
    return stock if negligible else replace(stock, accumulator=rule.accumulator + rule.eps, eps=0.0)


def argument(rule: UpdateRule, field: str, rate: float) -> tuple[str, str]:
    """PyTorch's name for one of a rule's fields, and its value as source."""
    if field == "gain":
        return "lr", number(rate * rule.gain)
    if field in ("momentum", "rho") and rule.family in ("Adam", "Adamax", "NAdam"):
        return "betas", f"({number(rule.momentum)}, {number(rule.rho)})"
    names = {"rho": "alpha" if rule.family == "RMSprop" else "rho", "accumulator": "initial_accumulator_value"}
    value = getattr(rule, field)
    return names.get(field, field), str(value) if isinstance(value, bool) else number(value)


@dataclass(frozen=True)
class OptimizerRecipe:
    callee: str
    arguments: dict[str, str]
    decay_by_hand: float = 0.0  # most of PyTorch's optimizers have no decoupled decay
    definition: str = ""  # of the class, unless it is a stock one

    @classmethod
    def stock(cls, wanted: UpdateRule, rate: float) -> OptimizerRecipe:
        rule = in_pytorch_form(wanted)
        kind: str = rule.family
        arguments, l2, decay = _arguments(rule, rate), rule.l2, rule.decay / rule.gain
        if rule.family == "SGD" and not rule.momentum:
            l2, decay = l2 + decay, 0.0
        if l2:
            arguments["weight_decay"] = number(l2)
        elif decay and rule.family == "Adam":
            kind, arguments["weight_decay"], decay = "AdamW", number(decay), 0.0
        elif decay and rule.family == "NAdam":
            arguments.update(weight_decay=number(decay), decoupled_weight_decay="True")
            decay = 0.0
        return cls(f"torch.optim.{kind}", arguments, decay)

    @classmethod
    def exact(cls, rule: UpdateRule, rate: float) -> OptimizerRecipe:
        stock = cls.stock(rule, rate)
        if rule.family not in ("SGD", "Adam", "RMSprop") or in_pytorch_form(rule) == rule or (rule.l2 and rule.decay):
            return stock
        kind = stock.callee.rpartition(".")[2]
        arguments = _arguments(rule, rate) | (
            {"weight_decay": number(rule.l2 + rule.decay)} if rule.l2 + rule.decay else {}
        )
        if replace(in_pytorch_form(rule), eps_at="uncorrected") == rule:
            return cls(f"TensorFlow{kind}", arguments, definition=_ADAM.format(kind=kind))
        body = "".join(f"\n{' ' * 16}{line}" for line in _update_lines(rule))
        return cls(f"TensorFlow{kind}", arguments, definition=_BY_ELEMENT.format(kind=kind) + body)

    def call(self, parameters: str = "params") -> str:
        return f"{self.callee}({parameters}, {', '.join(f'{name}={code}' for name, code in self.arguments.items())})"

    @property
    def text(self) -> str:
        if self.definition:
            return f"Use `{self.call()}`, with this class:\n{self.definition}"
        shrink = f', with p.mul_(1 - group["lr"] * {number(self.decay_by_hand)}) under torch.no_grad() before each step'
        return f"Use `{self.call()}`{shrink * bool(self.decay_by_hand)}."

    def response(self, rates: Sequence[float], coupled: float = 0.0) -> Response:
        """Of the very text that the user is given, which is ours and holds only numbers."""
        scope: dict[str, Any] = {"torch": torch, "params": [torch.nn.Parameter(torch.zeros(1))]}
        exec(f"{self.definition}\noptimizer = {self.call()}", scope)
        around = NOTHING_AROUND | {"decay": self.decay_by_hand, "coupled": coupled}
        return Stub(scope["optimizer"], scope["optimizer"].param_groups[0]).response(rates, around)


def _arguments(rule: UpdateRule, rate: float) -> dict[str, str]:
    stated = [field for field in ("gain", *_ARGUMENTS[rule.family]) if getattr(rule, field) or field in ("eps", "rho")]
    return dict(argument(rule, field, rate) for field in stated)


def _update_lines(rule: UpdateRule) -> Iterator[str]:
    def state(name: str, start: float = 0.0) -> str:
        return f'self.state[p].setdefault("{name}", torch.{"ones" if start else "zeros"}_like(p))'

    def root(squares: str) -> str:
        return f'({squares} + group["eps"]).sqrt()' if rule.eps_at == "root" else f'({squares}.sqrt() + group["eps"])'

    grad, rate = "p.grad", 'group["lr"]'
    if rule.l2:
        yield 'grad = p.grad + group["weight_decay"] * p.data'
        grad = "grad"
    if rule.decay:
        yield 'p.data.mul_(1 - group["lr"] * group["weight_decay"])'
    move = grad
    if rule.family == "RMSprop":
        yield f'square = {state("square", rule.accumulator)}.lerp_({grad}**2, 1 - group["alpha"])'
        if rule.centered:
            yield f'square = square - {state("mean")}.lerp_({grad}, 1 - group["alpha"]) ** 2'
        move = f"{grad} / {root('square')}"
    elif rule.family == "Adam":
        yield f'mean = {state("mean")}.lerp_({grad}, 1 - group["betas"][0])'
        yield f'square = {state("square")}.lerp_({grad}**2, 1 - group["betas"][1])'
        move = f"mean / {root('square')}"
        if rule.corrects_bias:
            yield 'count = self.state[p]["step"] = self.state[p].get("step", 0) + 1'
            move += ' * (1 - group["betas"][1] ** count) ** 0.5 / (1 - group["betas"][0] ** count)'
    if rule.momentum and rule.family != "Adam":
        push, rate = (f"{rate} * {move}", "") if rule.rate_in_velocity else (move, rate)
        yield f'velocity = {state("velocity")}.mul_(group["momentum"]).add_({push})'
        move = f'({push} + group["momentum"] * velocity)' if rule.nesterov else "velocity"
    yield f"p.data.sub_({' * '.join(filter(None, (rate, move, '(p.grad != 0)' * rule.skips_rows)))})"
