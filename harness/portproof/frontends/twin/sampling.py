"""Reading channels-first images between their pixels. Each operation is recorded as one node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from portproof.observe.record.marks import primitive

Read = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # the pixels at these rows and columns, channels last


def _nearest(read: Read, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Halves round away from zero, as in C."""
    return read(*((each.abs() + 0.5).floor() * each.sign() for each in (rows.detach(), columns.detach())))


def _bilinear(read: Read, rows: torch.Tensor, columns: torch.Tensor, after: Callable[..., Any]) -> torch.Tensor:
    """`after` gives the later of a position's two neighbours."""
    top, left = rows.detach().floor(), columns.detach().floor()
    bottom, right = after(rows.detach()), after(columns.detach())
    upper, lower = (read(row, left).lerp(read(row, right), (columns - left)[..., None]) for row in (top, bottom))
    return upper.lerp(lower, (rows - top)[..., None])


def _reader(x: torch.Tensor, images: torch.Tensor, outside: float | None) -> Read:
    """Beyond the edge it reads `outside`, or else the edge."""
    pixels, (height, width) = x.permute(0, 2, 3, 1), x.shape[2:]

    def read(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        row, column = rows.long().clamp(0, height - 1), columns.long().clamp(0, width - 1)
        found = pixels[images.long()[:, None, None], row, column]
        return found if outside is None else found.where(((row == rows) & (column == columns))[..., None], outside)

    return read


def _along(start: torch.Tensor, end: torch.Tensor, count: int, size: int) -> torch.Tensor:
    """In the order of TensorFlow's own arithmetic, whose rounding decides whether the last position is inside."""
    if count == 1:
        return (0.5 * (start + end) * (size - 1))[:, None]
    return (start * (size - 1))[:, None] + torch.arange(count) * ((end - start) * (size - 1) / (count - 1))[:, None]


@primitive
def crop_and_resize(
    x: torch.Tensor, boxes: torch.Tensor, images: torch.Tensor, *, size: Sequence[int], method: str, outside: float
) -> torch.Tensor:
    """`boxes` has (top, left, bottom, right) from 0 to 1, and `images` the image that each is cut from."""

    def positions(boxes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, columns = (_along(boxes[:, at], boxes[:, at + 2], size[at], x.shape[2 + at]) for at in (0, 1))
        return rows[:, :, None], columns[:, None, :]

    rows, columns = positions(boxes.detach().float())
    inside = (rows >= 0) & (rows <= x.shape[2] - 1) & (columns >= 0) & (columns <= x.shape[3] - 1)
    down, across = positions(boxes)
    y = _bilinear(_reader(x if method == "bilinear" else x.detach(), images, None), down, across, torch.ceil)
    if method == "nearest":  # the boxes get the bilinear gradient all the same
        y = _nearest(_reader(x, images, None), rows, columns) + (y - y.detach())
    return y.where(inside[..., None], outside).permute(0, 3, 1, 2)


def _folded(positions: torch.Tensor, size: int, border: str) -> torch.Tensor:
    """Where a position beyond the edge reads."""
    if border == "constant":
        return positions
    below, above = positions < 0, positions > size - 1
    if border == "reflect":
        near = positions.fmod(2 * size)
        mirrored = torch.where(near < -size, near + 2 * size, -near - 1)
        positions = torch.where(below, mirrored, torch.where(above & (near >= size), 2 * size - near - 1, near))
    elif border == "wrap" and size > 1:
        laps = torch.where(below, (-positions / (size - 1)).trunc() + 1, -(positions / (size - 1)).trunc() * above)
        positions = positions + size * laps
    return positions.clamp(0, size - 1)


def _project(
    x: torch.Tensor, transforms: torch.Tensor, size: Sequence[int], method: str, border: str, outside: float
) -> torch.Tensor:
    a = transforms.T[..., None, None]
    row, column = torch.arange(size[0], dtype=x.dtype)[:, None], torch.arange(size[1], dtype=x.dtype)
    depth = a[6] * column + a[7] * row + 1
    divisor = depth.where(depth != 0, 1)
    columns = _folded((a[0] * column + a[1] * row + a[2]) / divisor, x.shape[3], border)
    rows = _folded((a[3] * column + a[4] * row + a[5]) / divisor, x.shape[2], border)
    read = _reader(x, torch.arange(len(x)), outside)
    y = (
        _nearest(read, rows, columns)
        if method == "nearest"
        else _bilinear(read, rows, columns, lambda p: p.floor() + 1)
    )
    return y.where((depth != 0)[..., None], outside).permute(0, 3, 1, 2)


class _Projection(torch.autograd.Function):
    """TensorFlow's gradient is no derivative: it is the inverse transform of the upstream gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, transforms: torch.Tensor, *settings: Any) -> torch.Tensor:
        ctx.transforms, ctx.size, ctx.modes = transforms.detach(), x.shape[2:], settings[1:3]
        return _project(x, transforms, *settings)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inverse = F.pad(ctx.transforms, (0, 1), value=1).reshape(-1, 3, 3).inverse().flatten(1)
        method, border = ctx.modes
        return (_project(upstream, inverse[:, :8] / inverse[:, 8:], ctx.size, method, border, 0), *[None] * 5)


@primitive
def projective_transform(
    x: torch.Tensor, transforms: torch.Tensor, *, size: Sequence[int], method: str, border: str, outside: float
) -> torch.Tensor:
    """`transforms` has the first eight entries of each matrix that takes an output's (x, y) to the input's."""
    return _Projection.apply(x, transforms, size, method, border, outside)  # type: ignore[no-any-return]
