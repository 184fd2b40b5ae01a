"""Reading an index map off two tensors that hold the same numbers in other places."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from portproof.ir.node import Node
from portproof.mapping.cells import Cells

_NEIGHBOURS = 48  # in the order of the first number, where the other numbers then decide
_SAMPLE = 4096


def equal_rows(
    ours: torch.Tensor, theirs: torch.Tensor, tolerance: float
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Guesses at which of our rows are which of theirs. Rows of zeros say nothing.

    First comes a sample of those that equal just one row. Then, since tables whose results are summed all have the
    same gradients, the single pairs that one row takes part in.
    """
    left, right = (side.any(1).nonzero()[:, 0] for side in (ours, theirs))
    if not len(left) or not len(right):
        return
    if len(left) > _SAMPLE:
        left = left[torch.randint(len(left), (_SAMPLE,), generator=torch.Generator().manual_seed(0))]
    keys, order = theirs[right, 0].sort()
    width = min(2 * _NEIGHBOURS, len(keys))
    start = torch.searchsorted(keys, ours[left, 0].contiguous()) - _NEIGHBOURS
    near = right[order[start.clamp(0, len(keys) - width)[:, None] + torch.arange(width)]]
    is_equal = (theirs[near] - ours[left, None]).norm(dim=2) <= tolerance * ours[left].norm(dim=1, keepdim=True)
    here, there = left[:, None].expand_as(near)[is_equal], near[is_equal]
    is_sure = (is_equal.sum(1, keepdim=True) == 1).expand_as(near)[is_equal]
    if bool(is_sure.any()):
        yield here[is_sure], there[is_sure]
    rivals = ((here == here[:1]) | (there == there[:1])).nonzero()
    yield from ((here[pair], there[pair]) for pair in (rivals if len(rivals) > 1 else ()))


def strided_views(
    ours: Sequence[Cells], here: torch.Tensor, theirs: Sequence[Cells], there: torch.Tensor
) -> Iterator[tuple[Cells, Cells]]:
    """The blocks of two weights that are strided views of the other weight, given that `here` lies at `there`.

    Such a view may select a part, reorder axes, and join or split them. It can't flip a kernel, swap the parts of a
    concatenation or permute at will, so those faults are never absorbed into the weights.
    """
    yield from _views(ours, here, theirs[0].leaf, there)
    yield from ((view, block) for block, view in _views(theirs, there, ours[0].leaf, here))


def _views(
    blocks: Sequence[Cells], own: torch.Tensor, other: Node, positions: torch.Tensor
) -> Iterator[tuple[Cells, Cells]]:
    for block in blocks:
        listed = block.listed().reshape(-1)
        place = torch.full((block.leaf.size,), -1)
        place[listed] = torch.arange(len(listed))
        if len(listed) <= other.size and int(listed.min()) >= 0 and int(place[own].min()) >= 0:
            coordinates = torch.stack(torch.unravel_index(place[own], block.shape or (1,)), 1)
            if (view := _view(block.shape or (1,), coordinates, other, positions)) is not None:
                yield block, Cells(other, view.reshape(block.shape) if not block.shape else view)


def _view(
    shape: tuple[int, ...], coordinates: torch.Tensor, other: Node, positions: torch.Tensor
) -> torch.Tensor | None:
    # Along an axis that the sample does not vary (one row of a table), the block is taken to lie as it does itself.
    strides = torch.tensor(torch.empty(shape, device="meta").stride())
    steps, moves = coordinates - coordinates[0], positions - positions[0]
    varies = steps.any(0)
    if bool(varies.any()):
        rows = torch.randint(len(moves), (_SAMPLE,), generator=torch.Generator().manual_seed(0))
        rows = rows if len(moves) > _SAMPLE else torch.arange(len(moves))
        fitted = torch.linalg.lstsq(
            steps[rows][:, varies].double(), moves[rows, None].double(), driver="gelsd"
        ).solution
        strides[varies] = fitted[:, 0].round().long()
    start = int(positions[0] - coordinates[0] @ strides)
    axes = sorted((step, length) for step, length in zip(strides.tolist(), shape, strict=True) if length > 1)
    is_nested = all(step * length <= wider for (step, length), (wider, _) in itertools.pairwise([(1, 1), *axes]))
    last = start + sum(step * (length - 1) for step, length in axes)
    if not (is_nested and start >= 0 and last < other.size and torch.equal(steps @ strides, moves)):
        return None
    return torch.empty(other.size, dtype=torch.int8).as_strided(shape, strides.tolist(), start)
