"""Resizing, cropping and warping."""

from __future__ import annotations

import numpy as np
import torch

from portproof.frontends.twin.call import Call, Unsupported
from portproof.frontends.twin.primitives import resize
from portproof.frontends.twin.registry import rule
from portproof.frontends.twin.sampling import crop_and_resize, projective_transform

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


@rule("CropAndResize")
def crop_boxes(call: Call) -> torch.Tensor:
    x, size = call.channels_first(call.tensor().to(call.real)), tuple(call.ints(3))
    settings = {"size": size, "method": call.get("method", "bilinear"), "outside": call["extrapolation_value"]}
    return call.as_given(crop_and_resize(x, call.tensor(1), call.tensor(2), **settings))


@rule("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def warp(call: Call) -> torch.Tensor:
    x = call.channels_first(call.tensor())
    y = projective_transform(
        x.to(call.real),
        call.tensor(1),
        size=tuple(call.ints(2)),
        method=call["interpolation"].lower(),
        border=call.get("fill_mode", "CONSTANT").lower(),
        outside=call.plain(3) if len(call.values) > 3 else 0,
    )
    return call.as_given(y.to(x.dtype))
