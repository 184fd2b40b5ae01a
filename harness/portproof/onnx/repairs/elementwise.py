"""Arithmetic that onnx2torch lacks, or spells in a way that nobody would want to read."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from portproof.onnx.repairs.registry import Site, repairs

_REDUCTIONS = ("Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")


@repairs("Gelu")
def gelu(site: Site) -> Tensor:
    return F.gelu(site.input(0), approximate=site.attributes.get("approximate", "none"))


@repairs("Max", "Min")
def extreme(site: Site) -> Tensor:
    return functools.reduce(torch.maximum if site.node.op_type == "Max" else torch.minimum, site.inputs)  # type: ignore[arg-type, return-value]


@repairs("MatMul")
def dense(site: Site) -> Tensor:
    x, kernel = site.input(0), site.input(1)
    if site.scribe.is_live(kernel) or kernel.dim() != 2 or not kernel.is_floating_point():
        return x @ kernel
    return site.stock(nn.Linear(len(kernel), kernel.shape[1], bias=False, device="meta"), {"weight": kernel.T})(x)


@repairs(*(f"Reduce{name}" for name in _REDUCTIONS))
def reduction(site: Site) -> Tensor:
    """From opset 18 on, the axes are an input."""
    if site.input(1) is None:
        return site.by_onnx2torch()
    return site.by_onnx2torch(site.input(0), axes=site.input(1).tolist() or None, noop_with_empty_axes=None)


@repairs("Mish")
def mish(site: Site) -> Tensor:
    return F.mish(site.input(0))


@repairs("BiasGelu", "FastGelu")
def gelu_after_bias(site: Site) -> Tensor:
    """onnxruntime's own fusions, as its optimiser leaves them in a model."""
    x = site.input(0) if site.input(1) is None else site.input(0) + site.input(1)
    return F.gelu(x, approximate="tanh" if site.node.op_type == "FastGelu" else "none")


@repairs("GroupNormalization")
def group_norm(site: Site) -> Tensor:
    """Before opset 21 there is a scale and a shift for each group, and not for each channel."""
    x, settings = site.input(0), site.attributes
    weight, bias = (site.input(at).repeat_interleave(x.shape[1] // len(site.input(at))) for at in (1, 2))
    norm = nn.GroupNorm(
        settings["num_groups"], x.shape[1], float(f"{settings.get('epsilon', 1e-5):.6g}"), device="meta"
    )
    return site.stock(norm, {"weight": weight, "bias": bias})(x)


@repairs("GlobalMaxPool")
def global_maximum(site: Site) -> Tensor:
    return site.input(0).amax(tuple(range(2, site.input(0).dim())), keepdim=True)
