"""Convolutions and pooling with TensorFlow's padding, which is not the same on both sides."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from portproof.onnx.repairs.registry import NodeCall, repairs, torch_pads


@repairs("Conv", "MaxPool")
def padded_window(call: NodeCall) -> Tensor:
    before, after = _pads(call)
    return call.by_onnx2torch(auto_pad=None, pads=before + after)


@repairs("AveragePool")
def average_pool(call: NodeCall) -> Tensor:
    x, (before, after) = call.input(0), _pads(call)
    if before == after:
        return call.by_onnx2torch(auto_pad=None, pads=before + after)

    def pooled(values: Tensor) -> Tensor:
        return call.by_onnx2torch(F.pad(values, torch_pads(before, after)), auto_pad=None, pads=None)

    if call.attributes.get("count_include_pad"):
        return pooled(x)
    return pooled(x) / pooled(torch.ones_like(x))  # the share of each window that is not padding


@repairs("ConvTranspose")
def transposed_convolution(call: NodeCall) -> Tensor:
    """The full result, cropped. PyTorch's `padding` can only crop both sides alike."""
    sizes, settings = call.input(0).shape[2:], call.attributes
    strides, reaches = _window(call)
    extra = settings.get("output_padding", [0] * len(sizes))
    full = [(n - 1) * s + k + e for n, s, k, e in zip(sizes, strides, reaches, extra, strict=True)]
    mode = settings.get("auto_pad", "NOTSET")
    if "output_shape" in settings or mode.startswith("SAME"):
        wanted = settings.get("output_shape") or [n * s for n, s in zip(sizes, strides, strict=True)]
        before, after = _split([f - w for f, w in zip(full, wanted[-len(sizes) :], strict=True)], mode == "SAME_UPPER")
    else:
        before, after = _stated(call)
    explicit = {"auto_pad": None, "output_shape": None}
    if before == after:
        return call.by_onnx2torch(**explicit, pads=before + after)
    longer = [e + max(-a, 0) for e, a in zip(extra, after, strict=True)]  # a kernel narrower than its stride
    result = call.by_onnx2torch(**explicit, pads=None, output_padding=longer)
    return result[(..., *(slice(b, -a if a > 0 else None) for b, a in zip(before, after, strict=True)))]


def _window(call: NodeCall) -> tuple[list[int], list[int]]:
    """The strides, and how many elements the kernel spans."""
    settings = call.attributes
    kernel = settings.get("kernel_shape") or call.input(1).shape[2:]
    dilations = settings.get("dilations", [1] * len(kernel))
    return settings.get("strides", [1] * len(kernel)), [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]


def _pads(call: NodeCall) -> tuple[list[int], list[int]]:
    mode = call.attributes.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return _stated(call)
    windows = zip(call.input(0).shape[2:], *_window(call), strict=True)
    return _split([max((-(-n // s) - 1) * s + k - n, 0) for n, s, k in windows], mode == "SAME_UPPER")


def _stated(call: NodeCall) -> tuple[list[int], list[int]]:
    rank = call.input(0).dim() - 2
    pads = call.attributes.get("pads", [0] * 2 * rank)
    return pads[:rank], pads[rank:]


def _split(totals: list[int], odd_element_last: bool) -> tuple[list[int], list[int]]:
    before = [max(total // 2 if odd_element_last else total - total // 2, 0) for total in totals]
    return before, [total - first for total, first in zip(totals, before, strict=True)]
