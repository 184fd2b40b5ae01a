"""Reading an index map off two tensors that hold the same numbers in other places."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from portproof.ir.node import Node
from portproof.mapping.elements import Elements

_NEIGHBOURS = 256  # in the order of the first number, where the other numbers then decide
_SAMPLE = 4096


def equal_rows(
    ours: torch.Tensor, theirs: torch.Tensor, tolerance: float
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Guesses at which of our rows are which of theirs. Rows of zeros say nothing.

    First comes a sample of those that equal just one row. Then, since tables whose results are summed all have the
    same gradients, the single pairs that one row takes part in.
    """
    first, second = ours.numpy(), theirs.numpy()
    left, right = np.flatnonzero(first.any(1)), np.flatnonzero(second.any(1))
    if len(left) > _SAMPLE:
        left = np.unique(np.random.default_rng(0).choice(left, _SAMPLE))
    right = right[second[right, 0].argsort()]
    slack = tolerance * np.linalg.norm(first[left], axis=1)
    low = np.searchsorted(second[right, 0], first[left, 0] - slack)
    counts = (np.searchsorted(second[right, 0], first[left, 0] + slack, "right") - low).clip(max=_NEIGHBOURS)
    rows, ranks = np.nonzero(np.arange(counts.max(initial=0)) < counts[:, None])
    here, there = left[rows], right[low[rows] + ranks]
    is_equal = np.linalg.norm(first[here] - second[there], axis=1) <= slack[rows]
    if not is_equal.any():
        return
    here, there = here[is_equal], there[is_equal]
    is_sure = np.bincount(rows[is_equal])[rows[is_equal]] == 1
    rivals = np.flatnonzero((here == here[0]) | (there == there[0]))[:_NEIGHBOURS, None]
    for chosen in ([is_sure] if is_sure.any() else []) + (list(rivals) if len(rivals) > 1 else []):
        yield torch.from_numpy(here[chosen]), torch.from_numpy(there[chosen])


def strided_views(
    ours: Sequence[Elements],
    here: torch.Tensor,
    theirs: Sequence[Elements],
    there: torch.Tensor,
    may_overlap: bool = False,
) -> Iterator[tuple[Elements, Elements]]:
    """The blocks of two weights that are strided views of the other weight, given that `here` lies at `there`.

    Such a view may select a part, reorder axes, and join or split them. It can't flip a kernel, swap the parts of a
    concatenation or permute at will, so those faults are never absorbed into the weights.
    With `may_overlap`, the box around the given elements is tried too, as for one kernel that is split in two ways.
    """
    for is_cropped in (False, True) if may_overlap else (False,):
        yield from _views(ours, here, theirs[0].leaf, there, is_cropped)
        yield from ((view, block) for block, view in _views(theirs, there, ours[0].leaf, here, is_cropped))


def _views(
    blocks: Sequence[Elements], own: torch.Tensor, other: Node, positions: torch.Tensor, is_cropped: bool
) -> Iterator[tuple[Elements, Elements]]:
    for block in blocks:
        if not is_cropped and block.positions.numel() > other.size:
            continue
        listed = block.listed().reshape(-1).numpy()
        place = np.full(block.leaf.size, -1)
        place[listed] = np.arange(len(listed))
        if listed.min() < 0 or (found := place[own.numpy()]).min() < 0:
            continue
        part = block if block.shape else block.arranged(torch.atleast_1d)
        coordinates = np.stack(np.unravel_index(found, part.shape), 1)
        if is_cropped:
            box = tuple(map(slice, coordinates.min(0).tolist(), (coordinates.max(0) + 1).tolist()))
            part, coordinates = Elements(part.leaf, part.positions[box]), coordinates - coordinates.min(0)
        if (view := _view(part.shape, coordinates, other, positions.numpy())) is not None:
            yield part, Elements(other, view)


def _view(shape: tuple[int, ...], coordinates: np.ndarray, other: Node, positions: np.ndarray) -> torch.Tensor | None:
    # Along an axis that the sample does not vary (one row of a table), the block is taken to lie as it does itself.
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    steps, moves = coordinates - coordinates[0], positions - positions[0]
    if (varies := steps.any(0)).any():
        rows = np.random.default_rng(0).integers(len(moves), size=_SAMPLE) if len(moves) > _SAMPLE else slice(None)
        strides[varies] = np.linalg.lstsq(steps[rows][:, varies], moves[rows], rcond=None)[0].round()
    start = int(positions[0] - coordinates[0] @ strides)
    axes = sorted((step, length) for step, length in zip(strides.tolist(), shape, strict=True) if length > 1)
    is_nested = all(step * length <= wider for (step, length), (wider, _) in itertools.pairwise([(1, 1), *axes]))
    last = start + sum(step * (length - 1) for step, length in axes)
    if not (is_nested and start >= 0 and last < other.size and np.array_equal(steps @ strides, moves)):
        return None
    return torch.empty(other.size, dtype=torch.int8).as_strided(shape, strides.tolist(), start)
