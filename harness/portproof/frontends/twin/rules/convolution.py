"""Sliding windows: convolutions and pools, channels first and with their padding spelt out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.primitives import average_pool
from portproof.frontends.twin.registry import rule
from portproof.frontends.twin.rules.views import torch_pads

_CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_CONVOLVE_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
_MAX_POOL = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}


@dataclass(frozen=True)
class Geometry:
    """Each field has an entry for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    def padded(self, x: torch.Tensor, value: float = 0) -> torch.Tensor:
        return F.pad(x, torch_pads(self.pads), value=value) if any(map(any, self.pads)) else x

    def without(self, axis: int) -> Geometry:
        return Geometry(*(field[:axis] + field[axis + 1 :] for field in vars(self).values()))


def window(call: Call, sizes: Sequence[int], kernel: Sequence[int]) -> Geometry:
    """The operation's window over an input of these spatial sizes."""
    stride = call.spatial(call["strides"])
    dilation = call.spatial(call.get("dilations") or call.get("rates") or [1] * (len(kernel) + 2))
    pads = [(0, 0)] * len(kernel)
    if call["padding"] == "EXPLICIT":
        amounts = call["explicit_paddings"]
        pads = call.spatial(list(zip(amounts[::2], amounts[1::2], strict=True)))
    elif call["padding"] == "SAME":
        for axis, size in enumerate(sizes):
            reach = (kernel[axis] - 1) * dilation[axis] + 1
            total = max((math.ceil(size / stride[axis]) - 1) * stride[axis] + reach - size, 0)
            pads[axis] = (total // 2, total - total // 2)
    return Geometry(tuple(kernel), tuple(stride), tuple(dilation), tuple(pads))


def _added_axis(call: Call, kernel: Sequence[int], x: torch.Tensor) -> int | None:
    """TensorFlow runs a 1-D window as a 2-D one over an added axis, which may be either."""
    fitting = (axis for axis, size in enumerate(kernel) if size == 1 and x.shape[2 + axis] == 1)
    return next(fitting, None) if call.get("expanded") and len(kernel) == 2 else None


def _slide(
    call: Call, shape: Geometry, compute: Callable[..., torch.Tensor], x: torch.Tensor, *kernel: torch.Tensor
) -> torch.Tensor:
    """Without the added axis, as a port would."""
    added = _added_axis(call, shape.kernel, x)
    if added is None or any(shape.pads[added]):
        return call.as_given(compute(shape, x, *kernel))
    y = compute(shape.without(added), *(tensor.squeeze(2 + added) for tensor in (x, *kernel)))
    return call.as_given(y.unsqueeze(2 + added))


def torch_kernel(kernel: torch.Tensor) -> torch.Tensor:
    """(…, in, out) as (out, in, …); for a transposed convolution, (…, out, in) as (in, out, …)."""
    return kernel.permute(-1, -2, *range(kernel.ndim - 2))


def convolve(shape: Geometry, x: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
    groups = x.shape[1] // kernel.shape[1]
    return _CONVOLVE[len(shape.kernel)](shape.padded(x), kernel, None, shape.stride, 0, shape.dilation, groups)


@rule("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(call: Call) -> torch.Tensor:
    x, kernel = call.channels_first(call.tensor(0)), call.tensor(1)
    if call.operation.type == "DepthwiseConv2dNative":
        kernel = kernel.reshape(*kernel.shape[:2], 1, -1)
    shape = window(call, x.shape[2:], kernel.shape[:-2])
    if call.get("dilated"):
        shape = _dilated(call, shape, x)
    return _slide(call, shape, convolve, x, torch_kernel(kernel))


def _dilated(call: Call, shape: Geometry, x: torch.Tensor) -> Geometry:
    """From the block shape, paddings and crops of the SpaceToBatchND and BatchToSpaceND that stood around it."""
    dilation = call.ints(2)
    pads = [(pad[0] - crop[0], pad[1] - crop[1]) for pad, crop in zip(call.plain(3), call.plain(4), strict=True)]
    if len(dilation) < len(shape.kernel):
        added = _added_axis(call, shape.kernel, x) or 0
        dilation.insert(added, 1)
        pads.insert(added, (0, 0))
    return replace(shape, dilation=tuple(dilation), pads=tuple(pads))


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def transposed_convolution(call: Call) -> torch.Tensor:
    kernel, x = call.tensor(1), call.channels_first(call.tensor(2))
    wanted = call.ints(0)
    sizes = call.spatial(wanted) if len(wanted) == x.ndim else wanted
    groups = math.prod(wanted) // (wanted[0] * math.prod(sizes) * kernel.shape[-2]) if len(wanted) == x.ndim else 1
    if call.operation.type.startswith("Depthwise"):
        groups, kernel = kernel.shape[2], kernel.reshape(*kernel.shape[:2], 1, -1)

    def cropped(shape: Geometry, x: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
        y = _CONVOLVE_TRANSPOSED[x.ndim - 2](x, kernel, None, shape.stride, 0, 0, groups, shape.dilation)
        return shape.padded(y)

    shape = window(call, sizes, kernel.shape[:-2])
    axes = zip(x.shape[2:], sizes, shape.kernel, shape.stride, shape.dilation, shape.pads, strict=True)
    crops = [(-pad[0], size + pad[0] - (have - 1) * s - (k - 1) * d - 1) for have, size, k, s, d, pad in axes]
    return _slide(call, replace(shape, pads=tuple(crops)), cropped, x, torch_kernel(kernel))


def pool(call: Call, x: torch.Tensor) -> torch.Tensor:
    """The operation's pool, or that whose gradient it is."""
    x = call.channels_first(x)
    if (channels := math.prod(call["ksize"]) // math.prod(call.spatial(call["ksize"]))) > 1:
        return call.as_given(x.unflatten(1, (-1, channels)).amax(2))  # TensorFlow allows only this, and no overlap
    compute = _maximum if call.operation.type.startswith("Max") else _average
    return _slide(call, window(call, x.shape[2:], call.spatial(call["ksize"])), compute, x)


def _maximum(shape: Geometry, x: torch.Tensor) -> torch.Tensor:
    return _MAX_POOL[len(shape.kernel)](shape.padded(x, -math.inf), shape.kernel, shape.stride)


def _average(shape: Geometry, x: torch.Tensor) -> torch.Tensor:
    return average_pool(x, kernel=shape.kernel, stride=shape.stride, pads=shape.pads)


@rule("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pooling(call: Call) -> torch.Tensor:
    return pool(call, call.tensor())


@rule("MaxPoolV2")
def pooling_by_inputs(call: Call) -> torch.Tensor:
    attrs = {**call.operation.attrs, "ksize": call.ints(1), "strides": call.ints(2)}
    return pool(replace(call, operation=replace(call.operation, attrs=attrs)), call.tensor())


@rule("MaxPoolWithArgmax")
def pooling_with_positions(call: Call) -> list[torch.Tensor]:
    x = call.channels_first(call.tensor())
    batch, channels, height, width = x.shape
    shape = window(call, x.shape[2:], call.spatial(call["ksize"]))
    padded = shape.padded(x, -math.inf)
    y, flat = F.max_pool2d(padded, shape.kernel, shape.stride, return_indices=True)
    rows, columns = flat // padded.shape[3] - shape.pads[0][0], flat % padded.shape[3] - shape.pads[1][0]
    # Before the setting existed, the CPU's positions counted the batch.
    if call.get("include_batch_in_index", True):
        rows = rows + torch.arange(batch).reshape(-1, 1, 1, 1) * height
    positions = (rows * width + columns) * channels + torch.arange(channels).reshape(-1, 1, 1)
    return [call.as_given(y), call.as_given(positions)]


def _patches(call: Call, kernel: Sequence[int], outside: float = 0) -> torch.Tensor:
    """By batch, position, place in the window and channel."""
    x = call.channels_first(call.tensor())
    shape = window(call, x.shape[2:], kernel)
    x = shape.padded(x, outside)
    for axis, (size, stride, dilation) in enumerate(zip(shape.kernel, shape.stride, shape.dilation, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(1, -1)


@rule("ExtractImagePatches", "ExtractVolumePatches")
def patches(call: Call) -> torch.Tensor:
    return _patches(call, call.spatial(call["ksizes"])).flatten(len(call["ksizes"]) - 1)


@rule("Dilation2D")
def morphological_dilation(call: Call) -> torch.Tensor:
    heights = call.tensor(1)
    return (_patches(call, heights.shape[:2], -math.inf) + heights).flatten(3, 4).max(3).values
