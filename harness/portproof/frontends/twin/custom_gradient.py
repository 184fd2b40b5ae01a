"""A tf.custom_gradient or an overridden gradient, as the torch.autograd.Function that a port would write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Forward = Callable[[Sequence[Any]], list[Any]]
# Of the inputs, the results and their gradients: the gradients of the first inputs.
Gradients = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class _Plan:
    """Holds no tensor of the run that made it, so that a recording can apply it again."""

    forward: Forward
    gradients: Gradients
    known: tuple[Any, ...]  # the inputs, with None for each tensor

    def filled(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        remaining = iter(tensors)
        return [next(remaining) if value is None else value for value in self.known]


class CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = [torch.as_tensor(result).clone() for result in plan.forward(plan.filled(tensors))]
        ctx.plan, ctx.inputs = plan, len(tensors)
        ctx.save_for_backward(*tensors, *results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        plan, saved = ctx.plan, ctx.saved_tensors
        found = plan.gradients(plan.filled(saved[: ctx.inputs]), saved[ctx.inputs :], upstream)
        found += [None] * (len(plan.known) - len(found))
        return (None, *(gradient for gradient, value in zip(found, plan.known, strict=True) if value is None))


def with_custom_gradient(forward: Forward, gradients: Gradients, values: Sequence[Any]) -> list[Any]:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if not tensors:
        return forward(values)
    known = tuple(None if isinstance(value, torch.Tensor) else value for value in values)
    return list(CustomGradient.apply(_Plan(forward, gradients, known), *tensors))
