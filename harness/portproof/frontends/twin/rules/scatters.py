"""Scatters, reductions by segment, and counts."""

from __future__ import annotations

import math

import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule
from portproof.frontends.twin.rules.indexing import coordinates, gathered_rows, strided

_REDUCERS = {"Max": "amax", "Min": "amin", "Mean": "mean", "Prod": "prod", "Mul": "prod"}


def _reduced_into(x: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor, how: str, own: bool) -> torch.Tensor:
    spread = positions.reshape(-1, *[1] * (rows.ndim - 1)).expand(rows.shape)
    return x.scatter_reduce(0, spread, rows, _REDUCERS[how], include_self=own)


@rule("ScatterNd")
def scatter(call: Call) -> torch.Tensor:
    """Also the dense form of a sparse tensor, which is likewise positions, values and a shape."""
    updates = call.tensor(1)
    return updates.new_zeros(call.ints(2)).index_put(coordinates(call.tensor(0)), updates, accumulate=True)


@rule(*("TensorScatter" + how for how in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")))
def scatter_into(call: Call) -> torch.Tensor:
    """Also a variable's scatters, of which those `by_row` have one position for each update and no coordinates."""
    x, positions, updates = call.tensors()
    how = call.operation.type.removeprefix("TensorScatter")
    index = (positions.long(),) if call.get("by_row") else coordinates(positions)
    if how in ("Update", "Add", "Sub"):
        return x.index_put(index, -updates if how == "Sub" else updates, accumulate=how != "Update")
    leading, rest = x.shape[: len(index)], x.shape[len(index) :]
    flat = torch.arange(math.prod(leading)).reshape(leading)[index]
    rows, table = updates.expand((*flat.shape, *rest)).reshape(-1, *rest), x.reshape(-1, *rest)
    if how == "Div":
        return x / _reduced_into(torch.ones_like(table), flat, rows, "Mul", True).reshape(x.shape)
    return _reduced_into(table, flat, rows, how, True).reshape(x.shape)


@rule("TensorStridedSliceUpdate")
def replace_slice(call: Call) -> torch.Tensor:
    x = call.tensor()
    positions = strided(call, torch.arange(x.numel()).reshape(x.shape))
    return x.reshape(-1).index_put((positions,), call.tensor(4)).reshape(x.shape)


def _block(call: Call, position: int, sizes: list[int]) -> tuple[slice, ...]:
    """XLA moves a block that would stick out."""
    room = [whole - size for whole, size in zip(call.tensor().shape, sizes, strict=True)]
    starts = [min(max(start, 0), most) for start, most in zip(call.ints(position), room, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


@rule("XlaDynamicSlice")
def read_block(call: Call) -> torch.Tensor:
    return call.tensor()[_block(call, 1, call.ints(2))]


@rule("XlaDynamicUpdateSlice")
def replace_block(call: Call) -> torch.Tensor:
    result, update = call.tensor().clone(), call.tensor(1)
    result[_block(call, 2, list(update.shape))] = update
    return result


def _by_segment(x: torch.Tensor, segments: torch.Tensor, count: int, how: str, empty: float = 0) -> torch.Tensor:
    rows = x.reshape(segments.numel(), *x.shape[segments.ndim :])
    # Rows of a negative segment are dropped: they go to a spare one.
    segments = torch.where(segments < 0, count, segments).reshape(-1).long()
    start = rows.new_full((count + 1, *rows.shape[1:]), 1 if how == "Prod" else empty)
    if how == "Sum":
        return start.index_add(0, segments, rows)[:count]
    return _reduced_into(start, segments, rows, how, False)[:count]


@rule(*("Segment" + how for how in ("Sum", "Mean", "Max", "Min", "Prod")))
def reduce_sorted_segments(call: Call) -> torch.Tensor:
    count = max(call.ints(1), default=-1) + 1
    return _by_segment(call.tensor(0), call.tensor(1), count, call.operation.type.removeprefix("Segment"))


@rule(*("UnsortedSegment" + how for how in ("Sum", "Max", "Min", "Prod")))
def reduce_segments(call: Call) -> torch.Tensor:
    x, how = call.tensor(), call.operation.type.removeprefix("UnsortedSegment")
    limits = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype)
    return _by_segment(x, call.tensor(1), call.integer(2), how, {"Max": limits.min, "Min": limits.max}.get(how, 0))


@rule(*(f"SparseSegment{how}{end}" for how in ("Sum", "Mean", "SqrtN") for end in ("", "WithNumSegments")))
def look_up_bags(call: Call) -> torch.Tensor:
    """What tf.nn.embedding_lookup_sparse comes to."""
    segments, kind = call.tensor(2).long(), call.operation.type
    count = call.integer(3) if len(call.values) > 3 else max(call.ints(2), default=-1) + 1
    sums = _by_segment(gathered_rows(call.tensor(0), call.tensor(1).long()), segments, count, "Sum")
    if kind.startswith("SparseSegmentSum"):
        return sums
    sizes = segments.bincount(minlength=count).clamp(min=1).to(sums.dtype).reshape(-1, *[1] * (sums.ndim - 1))
    return sums / (sizes.sqrt() if "SqrtN" in kind else sizes)


@rule("Bincount", "DenseBincount")
def count_values(call: Call) -> torch.Tensor:
    values, size, weights = call.tensor(0).long(), call.integer(1), call.tensor(2)
    if call.operation.type == "Bincount":
        values = values.reshape(-1)
    weights = weights.reshape(values.shape) if weights.numel() else torch.ones_like(values, dtype=weights.dtype)
    counts = weights.new_zeros((*values.shape[:-1], size + 1)).scatter_add(-1, values.clamp(max=size), weights)
    return (counts[..., :size] != 0).to(weights.dtype) if call.get("binary_output") else counts[..., :size]


@rule("DynamicPartition")
def partition(call: Call) -> list[torch.Tensor]:
    x, parts = call.tensors()
    return [x[parts == part] for part in range(call["num_partitions"])]


@rule("DynamicStitch", "ParallelDynamicStitch")
def stitch(call: Call) -> torch.Tensor:
    half = len(call.values) // 2
    positions, parts = call.tensors(slice(half)), call.tensors(slice(half, None))
    rest = parts[0].shape[positions[0].ndim :]
    size = max(max(call.ints(at), default=-1) for at in range(half)) + 1
    result = parts[0].new_zeros(size, *rest)
    for where, part in zip(positions, parts, strict=True):
        result = result.index_put((where.reshape(-1).long(),), part.reshape(-1, *rest).to(result.dtype))
    return result
