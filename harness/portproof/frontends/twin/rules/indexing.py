"""Slices, gathers and searches."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule


def strided(call: Call, x: torch.Tensor) -> torch.Tensor:
    """`x` under the begin, end and strides that are inputs 1 to 3."""
    entries = list(zip(call.ints(1), call.ints(2), call.ints(3), strict=True))

    def marked(mask: str, at: int) -> bool:
        return bool(call[mask + "_mask"] >> at & 1)

    consuming = sum(not marked("ellipsis", at) and not marked("new_axis", at) for at in range(len(entries)))
    index: list[Any] = []
    axis, flipped = 0, []
    for at, (begin, end, step) in enumerate(entries):
        if marked("ellipsis", at):
            index.append(...)
            axis += x.ndim - consuming
        elif marked("new_axis", at):
            index.append(None)
        else:
            cut = slice(None if marked("begin", at) else begin, None if marked("end", at) else end, step)
            if marked("shrink_axis", at):
                index.append(begin)
            elif step > 0:
                index.append(cut)
            else:  # PyTorch has no negative steps
                start, stop, _ = cut.indices(x.shape[axis])
                index.append(slice(x.shape[axis] - 1 - start, x.shape[axis] - 1 - stop, -step))
                flipped.append(axis)
            axis += 1
    return (x.flip(flipped) if flipped else x)[tuple(index)]


@rule("StridedSlice")
def strided_slice(call: Call) -> torch.Tensor:
    return strided(call, call.tensor())


@rule("Slice")
def slice_by_sizes(call: Call) -> torch.Tensor:
    x = call.tensor()
    for axis, (begin, size) in enumerate(zip(call.ints(1), call.ints(2), strict=True)):
        if begin or size not in (-1, x.shape[axis]):
            x = x.narrow(axis, begin, x.shape[axis] - begin if size < 0 else size)
    return x


def gathered_rows(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    if x.ndim == 2 and x.is_floating_point():
        return F.embedding(positions, x)
    return x.index_select(0, positions.reshape(-1)).reshape((*positions.shape, *x.shape[1:]))


@rule("Gather", "GatherV2", "ResourceGather")
def gather(call: Call) -> torch.Tensor:
    x, positions = call.tensor(0), call.tensor(1).long()
    batch_axes = call.get("batch_dims", 0)
    batch_axes += positions.ndim if batch_axes < 0 else 0
    axis = call.integer(2) % x.ndim if call.operation.type == "GatherV2" else batch_axes
    shape = (*x.shape[:axis], *positions.shape[batch_axes:], *x.shape[axis + 1 :])
    if axis == 0:
        return gathered_rows(x, positions)
    if not batch_axes:
        return x.index_select(axis, positions.reshape(-1)).reshape(shape)
    spread = positions.reshape(*x.shape[:batch_axes], *[1] * (axis - batch_axes), -1, *[1] * (x.ndim - axis - 1))
    return x.gather(axis, spread.expand(*x.shape[:axis], -1, *x.shape[axis + 1 :])).reshape(shape)


def coordinates(positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return positions.long().unbind(-1)


@rule("GatherNd", "ResourceGatherNd")
def gather_by_coordinates(call: Call) -> torch.Tensor:
    return call.tensor(0)[coordinates(call.tensor(1))]


@rule("LowerBound", "UpperBound")
def search_sorted(call: Call) -> torch.Tensor:
    rows, values = (each.contiguous() for each in call.tensors())
    return torch.searchsorted(rows, values, right=call.operation.type == "UpperBound").to(call.dtype("out_type"))


@rule("Bucketize")
def bucket(call: Call) -> torch.Tensor:
    x = call.tensor()
    edges = torch.tensor(call["boundaries"], dtype=call.real)
    return torch.bucketize(x.to(call.real).contiguous(), edges, right=True)


@rule("Where")
def true_positions(call: Call) -> torch.Tensor:
    return torch.nonzero(call.tensor())


@rule("OneHot")
def one_hot(call: Call) -> torch.Tensor:
    positions, _, on, off = call.tensors()
    hot = positions.unsqueeze(-1) == torch.arange(call.integer(1))
    plain = call.is_known(2) and call.is_known(3) and (call.plain(2), call.plain(3)) == (1, 0)
    values = hot.to(on.dtype) if plain else torch.where(hot, on, off)
    return values if call["axis"] == -1 else values.movedim(-1, call["axis"])


@rule("ReverseSequence")
def reverse_within_lengths(call: Call) -> torch.Tensor:
    axes = (call["batch_dim"], call["seq_dim"])
    x, lengths = call.tensor(0).movedim(axes, (0, 1)), call.tensor(1).long().unsqueeze(1)
    steps = torch.arange(x.shape[1])
    order = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(1, order.reshape(*order.shape, *[1] * (x.ndim - 2)).expand(x.shape)).movedim((0, 1), axes)
