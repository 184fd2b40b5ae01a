"""Operations that only move values."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from portproof.onnx.repairs.registry import NodeCall, repairs, torch_pads

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@repairs("Identity")
def identity(call: NodeCall) -> Tensor:
    return call.input(0)


@repairs("DepthToSpace")
def depth_to_space(call: NodeCall) -> Tensor:
    x, block = call.input(0), call.attributes["blocksize"]
    if call.attributes.get("mode", "DCR") == "DCR":  # TensorFlow's order: row, column, channel
        x = x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, block)


@repairs("SpaceToDepth")
def space_to_depth(call: NodeCall) -> Tensor:
    block = call.attributes["blocksize"]
    return F.pixel_unshuffle(call.input(0), block).unflatten(1, (-1, block * block)).transpose(1, 2).flatten(1, 2)


@repairs("Pad")
def pad(call: NodeCall) -> Tensor:
    """PyTorch reflects only along the last axes, and a channels-last picture is padded along the middle ones."""
    x, mode = call.input(0), call.attributes.get("mode", "constant")
    amounts = call.attributes.get("pads") or call.input(1).tolist()
    axes = range(x.dim()) if call.input(3) is None else [axis % x.dim() for axis in call.input(3).tolist()]
    listed = zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True)
    padded = {axis: (before, after) for axis, before, after in sorted(listed) if before or after}
    if not padded:
        return x
    if mode == "constant":
        pairs = [padded.get(axis, (0, 0)) for axis in range(min(padded), x.dim())]
        value = call.attributes.get("value") if call.input(2) is None else call.input(2).item()
        return F.pad(x, torch_pads(*zip(*pairs, strict=True)), value=value or None)
    spatial = list(range(2, x.dim()))
    moved = spatial if min(padded) >= 2 else [axis - 1 for axis in spatial]
    pads = torch_pads(*zip(*(padded.get(axis, (0, 0)) for axis in moved), strict=True))
    if moved == spatial:
        return F.pad(x, pads, _PAD_MODES[mode])
    return F.pad(x.movedim(-1, 1), pads, _PAD_MODES[mode]).movedim(1, -1)


@repairs("Gather")
def gather(call: NodeCall) -> Tensor:
    """A lookup in a stored table is an embedding."""
    table, indices = call.input(0), call.input(1)
    is_table = not call.writer.is_live(table) and table.dim() == 2 and table.is_floating_point()
    if not (is_table and call.writer.is_live(indices) and call.attributes.get("axis", 0) == 0):
        return call.by_onnx2torch()
    return call.stock(torch.nn.Embedding(len(table), table.shape[1], device="meta"), {"weight": table})(indices)


@repairs("Reshape")
def reshape(call: NodeCall) -> Tensor:
    return call.input(0).reshape(call.input(1).tolist()) if call.attributes.get("allowzero") else call.by_onnx2torch()


@repairs("Trilu")
def triangle(call: NodeCall) -> Tensor:
    offset = 0 if call.input(1) is None else int(call.input(1))
    return call.input(0).triu(offset) if call.attributes.get("upper", 1) else call.input(0).tril(offset)


@repairs("OneHot")
def one_hot(call: NodeCall) -> Tensor:
    labels, depth, (off, on) = call.input(0).long().unsqueeze(-1), int(call.input(1)), call.input(2)
    hot = torch.where((labels == torch.arange(depth)) | (labels == torch.arange(-depth, 0)), on, off)
    return hot.movedim(-1, call.attributes.get("axis", -1))


@repairs("ReverseSequence")
def reverse_within_lengths(call: NodeCall) -> Tensor:
    is_time_first = call.attributes.get("time_axis", 0) == 0
    x, lengths = call.input(0), call.input(1).unsqueeze(1)
    steps = torch.arange(x.shape[0 if is_time_first else 1])
    order = torch.where(steps < lengths, lengths - 1 - steps, steps)
    order = (order.t() if is_time_first else order)[(..., *[None] * (x.dim() - 2))]
    return torch.take_along_dim(x, order, 0 if is_time_first else 1)


@repairs("ScatterElements")
def scatter(call: NodeCall) -> Tensor:
    x, axis, how = call.input(0), call.attributes.get("axis", 0), call.attributes.get("reduction", "none")
    positions = call.input(1).long().remainder(x.shape[axis])
    if how == "none":
        return x.scatter(axis, positions, call.input(2))
    reduction = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[how]
    return x.scatter_reduce(axis, positions, call.input(2), reduction)
