"""Resizing. onnx2torch ignores the pixel centres, the rounding and the cubic constant, with only a warning.

Resizing is linear, and each axis is resized alone, so resizing an identity matrix shows all that a node does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from portproof.onnx.repairs.registry import NodeCall, repairs
from portproof.onnx.runtime import Runtime

_IR_VERSION = 9  # one that every supported onnxruntime reads


def _from_the_corner(x: Tensor, size: Sequence[int]) -> Tensor:
    """TensorFlow 1's bilinear reads pixel i at i * scale: as align_corners does, given one more pixel on each side."""
    larger = [length + 1 for length in size]
    return F.interpolate(F.pad(x, (0, 1, 0, 1), "replicate"), larger, mode="bilinear", align_corners=True)[
        ..., :-1, :-1
    ]


_SPELLINGS: tuple[Callable[[Tensor, Sequence[int]], Tensor], ...] = (
    *(functools.partial(F.interpolate, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")),
    *(functools.partial(F.interpolate, mode=mode, align_corners=True) for mode in ("bilinear", "bicubic")),
    *(functools.partial(F.interpolate, mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
    _from_the_corner,
)


@repairs("Resize", "Upsample")
def resize(call: NodeCall) -> Tensor:
    x = call.input(0)
    matrices = {axis: matrix for axis in range(x.dim()) if (matrix := _matrix(call, axis)) is not None}
    if x.dim() == 4 and matrices and min(matrices) >= 2:
        probe = torch.rand(1, 1, *x.shape[2:], generator=torch.Generator().manual_seed(0))
        expected = _by_matrices(probe, matrices)
        for spelling in _SPELLINGS:
            if torch.allclose(spelling(probe, expected.shape[2:]), expected, rtol=0, atol=5e-5):
                return spelling(x, expected.shape[2:])
    return _by_matrices(x, matrices)


def _by_matrices(x: Tensor, matrices: dict[int, Tensor]) -> Tensor:
    for axis, matrix in matrices.items():
        x = (x.movedim(axis, -1) @ matrix.to(x.dtype)).movedim(-1, axis)
    return x


def _matrix(call: NodeCall, axis: int) -> Tensor | None:
    """(old length, new length), or None if the axis keeps its length."""
    settings, length = call.attributes, call.input(0).shape[axis]
    axes = [index % call.input(0).dim() for index in settings.pop("axes", range(call.input(0).dim()))]
    by_size = call.input(3) is not None and call.input(3).numel() > 0
    place = 3 if by_size else 2 if call.opset > 10 else 1
    asked = call.input(place)[axes.index(axis)].item() if axis in axes else None
    if asked in (None, length if by_size else 1):
        return None
    amounts = np.array([1, 1, length, asked], np.int64) if by_size else np.array([1, 1, 1, asked], np.float32)
    unused = onnx.numpy_helper.from_array(np.zeros(0, np.float32), "unused")
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(call.node.op_type, ["x", *["unused"] * (place - 1), "amounts"], ["y"], **settings)],
        "identity",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None)],
        [onnx.ValueInfoProto(name="y")],
        [onnx.numpy_helper.from_array(amounts, "amounts"), unused],
    )
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", call.opset)], ir_version=_IR_VERSION
    )
    return torch.from_numpy(Runtime(model).run({"x": np.eye(length, dtype=np.float32)[None, None]})["y"][0, 0])
