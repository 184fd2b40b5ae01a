"""TensorFlow's operations that no PyTorch call matches in every setting. Each is recorded as one node.

All take channels-first tensors with one to three spatial axes, in any float type, and have gradients.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from portproof.frontends.twin.resampling import nearest_sources, weights
from portproof.observe.record.marks import primitive

_AVERAGE = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}


@primitive
def average_pool(
    x: torch.Tensor, *, kernel: Sequence[int], stride: Sequence[int], pads: Sequence[Sequence[int]]
) -> torch.Tensor:
    """`pads` has (before, after) for each spatial axis; the padding is left out of the averages."""
    amounts = [amount for pair in reversed(pads) for amount in pair]

    def average(values: torch.Tensor) -> torch.Tensor:
        return _AVERAGE[len(kernel)](F.pad(values, amounts), tuple(kernel), tuple(stride))

    return average(x) / average(x.new_ones(1, 1, *x.shape[2:])) if any(amounts) else average(x)


@primitive
def resize(x: torch.Tensor, *, size: Sequence[int], method: str, centres: str, antialias: bool) -> torch.Tensor:
    """`centres` is "half_pixel", "corners" or "asymmetric" (TensorFlow 1's default: index times scale)."""
    for axis, wanted in enumerate(size, 2):
        if method == "nearest":
            x = x.index_select(axis, torch.from_numpy(nearest_sources(x.shape[axis], wanted, centres)))
        else:
            matrix = torch.from_numpy(weights(x.shape[axis], wanted, method, centres, antialias)).to(x.dtype)
            x = (x.movedim(axis, -1) @ matrix.T).movedim(-1, axis)
    return x.contiguous()


@primitive
def local_response_norm(x: torch.Tensor, *, radius: int, bias: float, alpha: float, beta: float) -> torch.Tensor:
    """`alpha` multiplies the sum of squares over 2 * radius + 1 channels, not their mean."""
    squares = F.pad(x.square(), [0, 0] * (x.ndim - 2) + [radius, radius])
    return x / (bias + alpha * squares.unfold(1, 2 * radius + 1, 1).sum(-1)) ** beta
