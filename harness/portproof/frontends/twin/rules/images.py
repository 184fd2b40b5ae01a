"""Resizing."""

from __future__ import annotations

import numpy as np
import torch

from portproof.frontends.twin.call import Call, Unsupported
from portproof.frontends.twin.primitives import resize
from portproof.frontends.twin.registry import rule

_METHODS = {
    "ResizeArea": "area",
    "ResizeBicubic": "bicubic",
    "ResizeBilinear": "bilinear",
    "ResizeNearestNeighbor": "nearest",
}
_KERNELS = {"triangle": "bilinear", "keyscubic": "bicubic"}


def resized(call: Call, x: torch.Tensor, size: list[int]) -> torch.Tensor:
    """By the operation's method, or that of which it is the gradient."""
    method = _METHODS[call.operation.type.removesuffix("Grad")]
    centres = "corners" if call["align_corners"] else "half_pixel" if call.get("half_pixel_centers") else "asymmetric"
    if method != "nearest" and not x.is_floating_point():
        x = x.to(call.real)
    y = resize(call.channels_first(x), size=tuple(size), method=method, centres=centres, antialias=False)
    return call.as_given(y)


@rule(*_METHODS)
def resize_image(call: Call) -> torch.Tensor:
    return resized(call, call.tensor(), call.ints(1))


@rule("ScaleAndTranslate")
def scale_and_translate(call: Call) -> torch.Tensor:
    x, size = call.channels_first(call.tensor()), call.ints(1)
    if any(call.plain(3)) or not np.allclose(call.plain(2), np.divide(size, x.shape[2:]), rtol=1e-5):
        raise Unsupported(call.operation, "it shifts the image, or scales it to another size than its output's")
    method = _KERNELS.get(call["kernel_type"], call["kernel_type"])
    x = x if x.is_floating_point() else x.to(call.real)
    return call.as_given(resize(x, size=tuple(size), method=method, centres="half_pixel", antialias=call["antialias"]))
