"""Operations along axes: sums, extremes and softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule


def _product(x: torch.Tensor, axes: list[int], keepdim: bool) -> torch.Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keepdim, dtype=x.dtype)
    return x


def _mean(x: torch.Tensor, axes: list[int], keepdim: bool) -> torch.Tensor:
    if x.is_floating_point() or x.is_complex():
        return x.mean(axes, keepdim)
    return x.double().mean(axes, keepdim).to(x.dtype)


_REDUCTIONS: dict[str, Callable[[torch.Tensor, list[int], bool], torch.Tensor]] = {
    "All": torch.all,
    "Any": torch.any,
    "EuclideanNorm": lambda x, axes, keepdim: torch.linalg.vector_norm(x, 2, axes, keepdim),
    "Max": torch.amax,
    "Mean": _mean,
    "Min": torch.amin,
    "Prod": _product,
    "Sum": torch.sum,
}


@rule(*_REDUCTIONS)
def reduce(call: Call) -> torch.Tensor:
    x, axes = call.tensor(), call.ints(1)
    # To PyTorch, no axes means all of them.
    if not axes or not x.ndim:
        return x
    if not x.numel() and call.operation.type in ("Max", "Min"):
        limits = (
            (-torch.inf, torch.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
        return x.new_full(x.sum(axes, call["keep_dims"]).shape, limits[call.operation.type == "Min"])
    return _REDUCTIONS[call.operation.type](x, sorted({axis % x.ndim for axis in axes}), call["keep_dims"])


@rule("ArgMax", "ArgMin")
def position_of_extreme(call: Call) -> torch.Tensor:
    x = call.tensor()
    find = torch.argmax if call.operation.type == "ArgMax" else torch.argmin
    return find(x.int() if x.dtype == torch.bool else x, call.integer(1))


@rule("Cumsum", "Cumprod", "CumulativeLogsumexp")
def accumulate(call: Call) -> torch.Tensor:
    table: dict[str, tuple[Any, float]] = {
        "Cumsum": (torch.cumsum, 0),
        "Cumprod": (torch.cumprod, 1),
        "CumulativeLogsumexp": (torch.logcumsumexp, -torch.inf),
    }
    function, start = table[call.operation.type]
    x, axis = call.tensor(), call.integer(1)
    y = function(x.flip(axis) if call["reverse"] else x, axis)
    if call["exclusive"]:
        y = torch.cat([torch.full_like(y.narrow(axis, 0, 1), start), y.narrow(axis, 0, y.shape[axis] - 1)], axis)
    return y.flip(axis) if call["reverse"] else y


@rule("TopKV2")
def largest(call: Call) -> list[torch.Tensor]:
    # Among equals TensorFlow takes the first, which topk doesn't promise.
    values, positions = torch.sort(call.tensor(), dim=-1, descending=True, stable=True)
    return [values[..., : call.integer(1)], positions[..., : call.integer(1)]]


@rule("NthElement")
def nth_smallest(call: Call) -> torch.Tensor:
    x = call.tensor()
    chosen = x.detach().sort(descending=call["reverse"]).values[..., call.integer(1), None]
    # Equal elements share the gradient, as they do in a maximum.
    return torch.where(x == chosen, x, x.amin(-1, keepdim=True).detach()).amax(-1)


@rule("InTopK", "InTopKV2")
def is_among_largest(call: Call) -> torch.Tensor:
    scores, labels = call.tensor(0), call.tensor(1).long()[:, None]
    own = scores.gather(1, labels.clamp(0, scores.shape[1] - 1))
    is_valid = (labels >= 0) & (labels < scores.shape[1]) & scores.isfinite().all(1, keepdim=True)
    return (is_valid & ((scores > own).sum(1, keepdim=True) < (call.get("k") or call.integer(2))))[:, 0]


@rule("Softmax")
def softmax(call: Call) -> torch.Tensor:
    return F.softmax(call.tensor(), -1)


@rule("LogSoftmax")
def log_softmax(call: Call) -> torch.Tensor:
    return F.log_softmax(call.tensor(), -1)
