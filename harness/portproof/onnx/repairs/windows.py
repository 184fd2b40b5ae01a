"""Convolutions and pooling with TensorFlow's padding, which is not the same on both sides."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from portproof.onnx.repairs.registry import Site, repairs, torch_pads


@repairs("Conv", "MaxPool")
def padded_window(site: Site) -> Tensor:
    before, after = _pads(site)
    return site.by_onnx2torch(auto_pad=None, pads=before + after)


@repairs("AveragePool")
def average_pool(site: Site) -> Tensor:
    x, (before, after) = site.input(0), _pads(site)
    if before == after:
        return site.by_onnx2torch(auto_pad=None, pads=before + after)

    def pooled(values: Tensor) -> Tensor:
        return site.by_onnx2torch(F.pad(values, torch_pads(before, after)), auto_pad=None, pads=None)

    if site.attributes.get("count_include_pad"):
        return pooled(x)
    return pooled(x) / pooled(torch.ones_like(x))  # the share of each window that is not padding


@repairs("ConvTranspose")
def transposed_convolution(site: Site) -> Tensor:
    """The full result, cropped. PyTorch's `padding` can only crop both sides alike."""
    sizes, settings = site.input(0).shape[2:], site.attributes
    strides, reaches = _window(site)
    extra = settings.get("output_padding", [0] * len(sizes))
    full = [(n - 1) * s + k + e for n, s, k, e in zip(sizes, strides, reaches, extra, strict=True)]
    mode = settings.get("auto_pad", "NOTSET")
    if "output_shape" in settings or mode.startswith("SAME"):
        wanted = settings.get("output_shape") or [n * s for n, s in zip(sizes, strides, strict=True)]
        before, after = _split([f - w for f, w in zip(full, wanted[-len(sizes) :], strict=True)], mode == "SAME_UPPER")
    else:
        before, after = _stated(site)
    explicit = {"auto_pad": None, "output_shape": None}
    if before == after:
        return site.by_onnx2torch(**explicit, pads=before + after)
    longer = [e + max(-a, 0) for e, a in zip(extra, after, strict=True)]  # a kernel narrower than its stride
    result = site.by_onnx2torch(**explicit, pads=None, output_padding=longer)
    return result[(..., *(slice(b, -a if a > 0 else None) for b, a in zip(before, after, strict=True)))]


def _window(site: Site) -> tuple[list[int], list[int]]:
    """The strides, and how many cells the kernel spans."""
    settings = site.attributes
    kernel = settings.get("kernel_shape") or site.input(1).shape[2:]
    dilations = settings.get("dilations", [1] * len(kernel))
    return settings.get("strides", [1] * len(kernel)), [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]


def _pads(site: Site) -> tuple[list[int], list[int]]:
    mode = site.attributes.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return _stated(site)
    windows = zip(site.input(0).shape[2:], *_window(site), strict=True)
    return _split([max((-(-n // s) - 1) * s + k - n, 0) for n, s, k in windows], mode == "SAME_UPPER")


def _stated(site: Site) -> tuple[list[int], list[int]]:
    rank = site.input(0).dim() - 2
    pads = site.attributes.get("pads", [0] * 2 * rank)
    return pads[:rank], pads[rank:]


def _split(totals: list[int], odd_cell_last: bool) -> tuple[list[int], list[int]]:
    before = [max(total // 2 if odd_cell_last else total - total // 2, 0) for total in totals]
    return before, [total - first for total, first in zip(totals, before, strict=True)]
