"""PyTorch's random operations as functions of one plain draw, so that two sides can share the draw."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from portproof.observe.record.dispatch import QuickDispatchMode, named_arguments
from portproof.observe.record.marks import primitive

Shaping = Callable[[torch.Tensor], torch.Tensor]


def plain_form(function: Any, arguments: Mapping[str, Any]) -> tuple[str, Shaping] | None:
    """For a random operation: its draw's kind, and what turns that draw into its result."""
    op = function._schema.name.split("::")[1].rstrip("_")
    if op == "bernoulli":
        keep = arguments.get("p", arguments["self"])
        # The same convention as TensorFlow's dropout: a high draw keeps.
        return "uniform", lambda draw: (draw >= 1 - keep).to(draw.dtype)
    if op in ("rand", "rand_like"):
        return "uniform", lambda draw: draw
    if op in ("randn", "randn_like"):
        return "normal", lambda draw: draw
    if op == "uniform":
        return "uniform", lambda draw: draw * (arguments["to"] - arguments["from"]) + arguments["from"]
    if op == "exponential":
        return "uniform", lambda draw: -draw.clamp(min=1e-20).log() / arguments["lambd"]
    if op == "normal":
        return "normal", lambda draw: draw * arguments["std"] + arguments["mean"]
    if op in ("randint", "randint_like", "random") and (high := arguments.get("high", arguments.get("to"))) is not None:
        return "uniform", lambda draw: integers(draw, arguments.get("low", arguments.get("from", 0)), high)
    if op == "randperm":
        return "uniform", lambda draw: draw.argsort()
    if op == "multinomial" and (arguments["replacement"] or arguments["num_samples"] == 1):
        return "uniform", lambda draw: categories(draw, arguments["self"])
    if op == "_standard_gamma":
        return "uniform", lambda draw: gamma_quantile(draw, arguments["self"])
    if op == "_sample_dirichlet":
        return "uniform", lambda draw: (gammas := gamma_quantile(draw, arguments["self"])) / gammas.sum(-1, True)
    if torch.Tag.nondeterministic_seeded in function.tags and "attention" not in op and "rnn" not in op:
        return op, lambda draw: draw
    return None


def integers(uniform: torch.Tensor, low: Any, high: Any) -> torch.Tensor:
    """From `low` up to but not including `high`."""
    steps = (uniform * (high - low)).long().clamp(max=high - low - 1)
    return steps if isinstance(low, int) and not low else steps + low


def categories(uniform: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each category has its share of the range from 0 to 1, along the last axis of `weights`."""
    ends = weights.detach().cumsum(-1).unsqueeze(-2)
    return (uniform.unsqueeze(-1) * ends[..., -1:] >= ends[..., :-1]).sum(-1)


@primitive
def gamma_quantile(uniform: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    """By halving the range of its logarithm. It moves with `alpha` as a reparametrised sample does."""
    wanted, shape = uniform.detach().double(), alpha.detach().double().expand(uniform.shape)
    log = torch.full_like(wanted, -40.0)
    for step in range(5, -45, -1):
        log += 2.0**step * torch.where(torch.special.gammainc(shape, log.exp()) < wanted, 1, -1)
    value = log.exp().clamp(min=torch.finfo(torch.float32).tiny)
    slope = torch._standard_gamma_grad(shape, value) if alpha.requires_grad else 0 * value
    return (value + slope * (alpha - alpha.detach())).to(uniform.dtype)


def parts_of(function: Any, result: torch.Tensor) -> list[torch.Tensor]:
    """One for each sample that an operation takes. To TensorFlow, a beta distribution is two gammas."""
    return list(result.unbind(-1)) if "dirichlet" in function._schema.name and result.shape[-1] == 2 else [result]


def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(list(parts), -1)


def sample(kind: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    if kind == "uniform":
        return torch.rand(shape, generator=generator)
    values = torch.randn(shape, generator=generator)
    return values.fmod(2) if kind == "truncated" else values


class SharedDraws(QuickDispatchMode):
    """Inside, the k-th random operation uses `draws[k]`, where there is one of its size."""

    def __init__(self, draws: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._draws = draws
        self._count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        form = plain_form(func, named_arguments(func, args, kwargs))
        if form is not None:
            parts = parts_of(func, result)
            given = [self._draws.get(self._count + offset) for offset in range(len(parts))]
            self._count += len(parts)
            found = [
                draw.reshape(parts[0].shape) for draw in given if draw is not None and draw.numel() == parts[0].numel()
            ]
            if len(found) == len(parts):
                result.copy_(form[1](joined(found).to(result.device)))
        return result
