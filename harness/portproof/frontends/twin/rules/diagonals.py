"""Diagonals and bands of matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule


@rule("MatrixBandPart")
def band(call: Call) -> torch.Tensor:
    x, below, above = call.tensor(), call.integer(1), call.integer(2)
    x = x if below < 0 else x.triu(-below)
    return x if above < 0 else x.tril(above)


def _offsets(call: Call, position: int) -> list[int]:
    """Of the diagonals that the operation names, the highest first."""
    ends = call.ints(position) if len(call.values) > position else [0]
    return list(range(ends[-1], ends[0] - 1, -1))


def _packing(call: Call, x: torch.Tensor, offsets: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each diagonal's offset, and the padding before and after it that makes it as long as the longest."""
    lengths = [min(x.shape[-2] + min(offset, 0), x.shape[-1] - max(offset, 0)) for offset in offsets]
    above, below = call.get("align", "LEFT_LEFT").split("_")
    for offset, length in zip(offsets, lengths, strict=True):
        spare = max(lengths) - length
        is_left = (offset >= 0 and above == "LEFT") or (offset <= 0 and below == "LEFT")
        yield (offset, 0, spare) if is_left else (offset, spare, 0)


def _with_diagonals(call: Call, x: torch.Tensor, packed: torch.Tensor, offsets: list[int]) -> torch.Tensor:
    diagonals = packed.unbind(-2) if len(offsets) > 1 else [packed]
    for values, (offset, before, after) in zip(diagonals, _packing(call, x, offsets), strict=True):
        x = x.diagonal_scatter(values[..., before : values.shape[-1] - after], offset, -2, -1)
    return x


@rule("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonal(call: Call) -> torch.Tensor:
    x, offsets = call.tensor(), _offsets(call, 1)
    if len(offsets) == 1:
        return x.diagonal(offsets[0], -2, -1)
    rows = [F.pad(x.diagonal(at, -2, -1), pads, value=call.plain(2)) for at, *pads in _packing(call, x, offsets)]
    return torch.stack(rows, -2)


@rule("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def with_diagonal(call: Call) -> torch.Tensor:
    return _with_diagonals(call, call.tensor(0), call.tensor(1), _offsets(call, 2))


@rule("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def from_diagonal(call: Call) -> torch.Tensor:
    packed, offsets = call.tensor(), _offsets(call, 1)
    rows, columns, fill = (call.plain(at) for at in (2, 3, 4)) if len(call.values) > 1 else (-1, -1, 0)
    least = packed.shape[-1] - min(offsets[0], 0), packed.shape[-1] + max(offsets[-1], 0)
    sizes = (max(least),) * 2 if rows == columns == -1 else (max(rows, least[0]), max(columns, least[1]))
    if offsets == [0] and sizes == least and not fill:
        return torch.diag_embed(packed)
    batch = packed.shape[: -2 if len(offsets) > 1 else -1]
    return _with_diagonals(call, packed.new_full((*batch, *sizes), fill), packed, offsets)


@rule("Diag")
def from_diagonal_of_any_rank(call: Call) -> torch.Tensor:
    x = call.tensor()
    return torch.diag(x.reshape(-1)).reshape(*x.shape, *x.shape)


@rule("DiagPart")
def diagonal_of_any_rank(call: Call) -> torch.Tensor:
    x = call.tensor()
    shape = x.shape[: x.ndim // 2]
    return x.reshape(math.prod(shape), -1).diagonal().reshape(shape)
