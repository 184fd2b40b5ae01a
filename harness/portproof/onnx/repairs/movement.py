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
