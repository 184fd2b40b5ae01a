"""Rounding to a few levels, with a gradient that passes straight through."""

from __future__ import annotations

import torch

from portproof.frontends.twin.call import Call, Unsupported, unrecorded
from portproof.frontends.twin.registry import rule
from portproof.observe.record.marks import primitive


def _passing(x: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`value`, with the gradient of `x`."""
    return value.detach() + (x - x.detach())


@primitive
def fake_quantise(x: torch.Tensor, low: torch.Tensor, high: torch.Tensor, *, first: int, last: int) -> torch.Tensor:
    """The range from `low` to `high` is moved so that zero is one of the levels from `first` to `last`."""
    step = ((high - low) / (last - first)).detach()
    zero = (first - low.detach() / step + 0.5).floor().clamp(first, last)
    low, high = _passing(low, (first - zero) * step), _passing(high, (last - zero) * step)
    clipped = torch.where(x < low, low, torch.where(x > high, high, x))
    return _passing(clipped, (clipped / step + 0.5).floor() * step)


@rule("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def quantise(call: Call) -> torch.Tensor:
    x = call.tensor()
    low, high = call.tensors(slice(1, None)) or (x.new_tensor(call["min"]), x.new_tensor(call["max"]))
    with unrecorded():
        if not (low < high).all():
            raise Unsupported(call.operation, "its range is empty")
    return fake_quantise(x, low, high, first=int(call["narrow_range"]), last=2 ** call["num_bits"] - 1)
