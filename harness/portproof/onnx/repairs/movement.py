"""Operations that only move values."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from portproof.onnx.repairs.registry import Site, repairs, torch_pads

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@repairs("Identity")
def identity(site: Site) -> Tensor:
    return site.input(0)


@repairs("DepthToSpace")
def depth_to_space(site: Site) -> Tensor:
    x, block = site.input(0), site.attributes["blocksize"]
    if site.attributes.get("mode", "DCR") == "DCR":  # TensorFlow's order: row, column, channel
        x = x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, block)


@repairs("SpaceToDepth")
def space_to_depth(site: Site) -> Tensor:
    block = site.attributes["blocksize"]
    return F.pixel_unshuffle(site.input(0), block).unflatten(1, (-1, block * block)).transpose(1, 2).flatten(1, 2)


@repairs("Pad")
def pad(site: Site) -> Tensor:
    """PyTorch reflects only along the last axes, and a channels-last picture is padded along the middle ones."""
    x, mode = site.input(0), site.attributes.get("mode", "constant")
    amounts = site.attributes.get("pads") or site.input(1).tolist()
    axes = range(x.dim()) if site.input(3) is None else [axis % x.dim() for axis in site.input(3).tolist()]
    listed = zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True)
    padded = {axis: (before, after) for axis, before, after in sorted(listed) if before or after}
    if not padded:
        return x
    if mode == "constant":
        pairs = [padded.get(axis, (0, 0)) for axis in range(min(padded), x.dim())]
        value = site.attributes.get("value") if site.input(2) is None else site.input(2).item()
        return F.pad(x, torch_pads(*zip(*pairs, strict=True)), value=value or None)
    spatial = list(range(2, x.dim()))
    moved = spatial if min(padded) >= 2 else [axis - 1 for axis in spatial]
    pads = torch_pads(*zip(*(padded.get(axis, (0, 0)) for axis in moved), strict=True))
    if moved == spatial:
        return F.pad(x, pads, _PAD_MODES[mode])
    return F.pad(x.movedim(-1, 1), pads, _PAD_MODES[mode]).movedim(1, -1)


@repairs("Gather")
def gather(site: Site) -> Tensor:
    """A lookup in a stored table is an embedding."""
    table, indices = site.input(0), site.input(1)
    is_table = not site.scribe.is_live(table) and table.dim() == 2 and table.is_floating_point()
    if not (is_table and site.scribe.is_live(indices) and site.attributes.get("axis", 0) == 0):
        return site.by_onnx2torch()
    return site.stock(torch.nn.Embedding(len(table), table.shape[1], device="meta"), {"weight": table})(indices)


@repairs("Reshape")
def reshape(site: Site) -> Tensor:
    return site.input(0).reshape(site.input(1).tolist()) if site.attributes.get("allowzero") else site.by_onnx2torch()


@repairs("Trilu")
def triangle(site: Site) -> Tensor:
    offset = 0 if site.input(1) is None else int(site.input(1))
    return site.input(0).triu(offset) if site.attributes.get("upper", 1) else site.input(0).tril(offset)


@repairs("OneHot")
def one_hot(site: Site) -> Tensor:
    labels, depth, (off, on) = site.input(0).long().unsqueeze(-1), int(site.input(1)), site.input(2)
    hot = torch.where((labels == torch.arange(depth)) | (labels == torch.arange(-depth, 0)), on, off)
    return hot.movedim(-1, site.attributes.get("axis", -1))


@repairs("ReverseSequence")
def reverse_within_lengths(site: Site) -> Tensor:
    is_time_first = site.attributes.get("time_axis", 0) == 0
    x, lengths = site.input(0), site.input(1).unsqueeze(1)
    steps = torch.arange(x.shape[0 if is_time_first else 1])
    order = torch.where(steps < lengths, lengths - 1 - steps, steps)
    order = (order.t() if is_time_first else order)[(..., *[None] * (x.dim() - 2))]
    return torch.take_along_dim(x, order, 0 if is_time_first else 1)


@repairs("ScatterElements")
def scatter(site: Site) -> Tensor:
    x, axis, how = site.input(0), site.attributes.get("axis", 0), site.attributes.get("reduction", "none")
    positions = site.input(1).long().remainder(x.shape[axis])
    if how == "none":
        return x.scatter(axis, positions, site.input(2))
    reduction = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[how]
    return x.scatter_reduce(axis, positions, site.input(2), reduction)
