"""Slices, gathers, scatters and diagonals."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from portproof.frontends.twin.call import Call, Unsupported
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


@rule("Gather", "GatherV2", "ResourceGather")
def gather(call: Call) -> torch.Tensor:
    x, positions = call.tensor(0), call.tensor(1).long()
    batch_axes = call.get("batch_dims", 0)
    batch_axes += positions.ndim if batch_axes < 0 else 0
    axis = call.integer(2) % x.ndim if call.operation.type == "GatherV2" else batch_axes
    shape = (*x.shape[:axis], *positions.shape[batch_axes:], *x.shape[axis + 1 :])
    if axis == 0 and x.ndim == 2 and x.is_floating_point():
        return F.embedding(positions, x)
    if not batch_axes:
        return x.index_select(axis, positions.reshape(-1)).reshape(shape)
    spread = positions.reshape(*x.shape[:batch_axes], *[1] * (axis - batch_axes), -1, *[1] * (x.ndim - axis - 1))
    return x.gather(axis, spread.expand(*x.shape[:axis], -1, *x.shape[axis + 1 :])).reshape(shape)


def _coordinates(positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return positions.long().unbind(-1)


@rule("GatherNd", "ResourceGatherNd")
def gather_by_coordinates(call: Call) -> torch.Tensor:
    return call.tensor(0)[_coordinates(call.tensor(1))]


@rule("ScatterNd")
def scatter(call: Call) -> torch.Tensor:
    """Also the dense form of a sparse tensor, which is likewise positions, values and a shape."""
    updates = call.tensor(1)
    return updates.new_zeros(call.ints(2)).index_put(_coordinates(call.tensor(0)), updates, accumulate=True)


@rule("SparseTensorDenseMatMul")
def sparse_product(call: Call) -> torch.Tensor:
    left, right = scatter(call), call.tensor(3)
    return (left.mH if call["adjoint_a"] else left) @ (right.mH if call["adjoint_b"] else right)


@rule("SparseTensorDenseAdd")
def sparse_sum(call: Call) -> torch.Tensor:
    return scatter(call) + call.tensor(3)


@rule("SparseDenseCwiseMul", "SparseDenseCwiseDiv", "SparseDenseCwiseAdd")
def on_stored_cells(call: Call) -> torch.Tensor:
    values, dense, kind = call.tensor(1), call.tensor(3), call.operation.type
    other = dense.expand(call.ints(2))[_coordinates(call.tensor(0))] if dense.ndim else dense
    return values * other if kind.endswith("Mul") else values / other if kind.endswith("Div") else values + other


@rule("SparseToDense")
def to_dense(call: Call) -> torch.Tensor:
    shape, positions = call.ints(1), call.tensor(0)
    return call.tensor(3).expand(shape).index_put(_coordinates(positions.reshape(-1, len(shape))), call.tensor(2))


@rule("LowerBound", "UpperBound")
def search_sorted(call: Call) -> torch.Tensor:
    rows, values = (each.contiguous() for each in call.tensors())
    return torch.searchsorted(rows, values, right=call.operation.type == "UpperBound").to(call.dtype("out_type"))


@rule("TensorScatterUpdate", "TensorScatterAdd")
def scatter_into(call: Call) -> torch.Tensor:
    x, positions, updates = call.tensors()
    return x.index_put(_coordinates(positions), updates, accumulate=call.operation.type == "TensorScatterAdd")


@rule("SegmentSum", "SegmentMean", "SegmentMax", "UnsortedSegmentSum", "UnsortedSegmentMax")
def reduce_by_segment(call: Call) -> torch.Tensor:
    x, segments, kind = call.tensor(0), call.tensor(1).long(), call.operation.type
    count = call.integer(2) if len(call.values) > 2 else max(call.ints(1)) + 1
    rows = x.reshape(-1, *x.shape[segments.ndim :])
    # Rows of a negative segment are dropped: they go to a spare one.
    segments = torch.where(segments < 0, count, segments).reshape(-1)
    lowest = (torch.finfo if rows.is_floating_point() else torch.iinfo)(rows.dtype).min
    empty = rows.new_full((count + 1, *rows.shape[1:]), lowest if kind == "UnsortedSegmentMax" else 0)
    if kind.endswith("Sum"):
        return empty.index_add(0, segments, rows)[:count]
    spread = segments.reshape(-1, *[1] * (rows.ndim - 1)).expand(rows.shape)
    return empty.scatter_reduce(0, spread, rows, "amax" if kind.endswith("Max") else "mean", include_self=False)[:count]


@rule("DynamicPartition")
def partition(call: Call) -> list[torch.Tensor]:
    x, parts = call.tensors()
    return [x[parts == part] for part in range(call["num_partitions"])]


@rule("DynamicStitch")
def stitch(call: Call) -> torch.Tensor:
    half = len(call.values) // 2
    positions, parts = call.tensors(slice(half)), call.tensors(slice(half, None))
    rest = parts[0].shape[positions[0].ndim :]
    size = max(max(call.ints(at), default=-1) for at in range(half)) + 1
    result = parts[0].new_zeros(size, *rest)
    for where, part in zip(positions, parts, strict=True):
        result = result.index_put((where.reshape(-1).long(),), part.reshape(-1, *rest).to(result.dtype))
    return result


@rule("Where")
def true_cells(call: Call) -> torch.Tensor:
    return torch.nonzero(call.tensor())


@rule("OneHot")
def one_hot(call: Call) -> torch.Tensor:
    positions, _, on, off = call.tensors()
    hot = positions.unsqueeze(-1) == torch.arange(call.integer(1))
    plain = call.is_known(2) and call.is_known(3) and (call.plain(2), call.plain(3)) == (1, 0)
    cells = hot.to(on.dtype) if plain else torch.where(hot, on, off)
    return cells if call["axis"] == -1 else cells.movedim(-1, call["axis"])


@rule("ReverseSequence")
def reverse_within_lengths(call: Call) -> torch.Tensor:
    axes = (call["batch_dim"], call["seq_dim"])
    x, lengths = call.tensor(0).movedim(axes, (0, 1)), call.tensor(1).long().unsqueeze(1)
    steps = torch.arange(x.shape[1])
    order = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(1, order.reshape(*order.shape, *[1] * (x.ndim - 2)).expand(x.shape)).movedim((0, 1), axes)


@rule("MatrixBandPart")
def band(call: Call) -> torch.Tensor:
    x, below, above = call.tensor(), call.integer(1), call.integer(2)
    x = x if below < 0 else x.triu(-below)
    return x if above < 0 else x.tril(above)


def _require_main_diagonal(call: Call, position: int) -> None:
    if len(call.values) > position and any(call.ints(position)):
        raise Unsupported(call.operation, "only the main diagonal is known")


@rule("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def from_diagonal(call: Call) -> torch.Tensor:
    _require_main_diagonal(call, 1)
    square = torch.diag_embed(call.tensor())
    if len(call.values) == 1:
        return square
    rows, columns = (max(call.integer(at) - square.shape[-1], 0) for at in (2, 3))
    return F.pad(square, (0, columns, 0, rows)) if rows or columns else square


@rule("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonal(call: Call) -> torch.Tensor:
    _require_main_diagonal(call, 1)
    return call.tensor().diagonal(dim1=-2, dim2=-1)


@rule("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def with_diagonal(call: Call) -> torch.Tensor:
    _require_main_diagonal(call, 2)
    return call.tensor(0).diagonal_scatter(call.tensor(1), dim1=-2, dim2=-1)


@rule("Diag")
def from_diagonal_of_any_rank(call: Call) -> torch.Tensor:
    x = call.tensor()
    return torch.diag(x.reshape(-1)).reshape(*x.shape, *x.shape)


@rule("DiagPart")
def diagonal_of_any_rank(call: Call) -> torch.Tensor:
    x = call.tensor()
    shape = x.shape[: x.ndim // 2]
    return x.reshape(math.prod(shape), -1).diagonal().reshape(shape)
