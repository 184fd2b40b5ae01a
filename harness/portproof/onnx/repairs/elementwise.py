"""Arithmetic that onnx2torch lacks, or spells in a way that nobody would want to read."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from portproof.onnx.repairs.registry import NodeCall, repairs

_REDUCTIONS = ("Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")


@repairs("Gelu")
def gelu(call: NodeCall) -> Tensor:
    return F.gelu(call.input(0), approximate=call.attributes.get("approximate", "none"))


@repairs("Max", "Min")
def extreme(call: NodeCall) -> Tensor:
    return functools.reduce(torch.maximum if call.node.op_type == "Max" else torch.minimum, call.inputs)  # type: ignore[arg-type, return-value]


@repairs("MatMul")
def dense(call: NodeCall) -> Tensor:
    x, kernel = call.input(0), call.input(1)
    if call.writer.is_live(kernel) or kernel.dim() != 2 or not kernel.is_floating_point():
        return x @ kernel
    return call.stock(nn.Linear(len(kernel), kernel.shape[1], bias=False, device="meta"), {"weight": kernel.T})(x)


@repairs(*(f"Reduce{name}" for name in _REDUCTIONS))
def reduction(call: NodeCall) -> Tensor:
    """From opset 18 on, the axes are an input."""
    if call.input(1) is None:
        return call.by_onnx2torch()
    return call.by_onnx2torch(call.input(0), axes=call.input(1).tolist() or None, noop_with_empty_axes=None)


@repairs("Mish")
def mish(call: NodeCall) -> Tensor:
    return F.mish(call.input(0))


@repairs("BiasGelu", "FastGelu")
def gelu_after_bias(call: NodeCall) -> Tensor:
    """onnxruntime's own fusions, as its optimiser leaves them in a model."""
    x = call.input(0) if call.input(1) is None else call.input(0) + call.input(1)
    return F.gelu(x, approximate="tanh" if call.node.op_type == "FastGelu" else "none")


@repairs("GroupNormalization")
def group_norm(call: NodeCall) -> Tensor:
    """Before opset 21 there is a scale and a shift for each group, and not for each channel."""
    x, settings = call.input(0), call.attributes
    weight, bias = (call.input(at).repeat_interleave(x.shape[1] // len(call.input(at))) for at in (1, 2))
    norm = nn.GroupNorm(
        settings["num_groups"], x.shape[1], float(f"{settings.get('epsilon', 1e-5):.6g}"), device="meta"
    )
    return call.stock(norm, {"weight": weight, "bias": bias})(x)


@repairs("GlobalMaxPool")
def global_maximum(call: NodeCall) -> Tensor:
    return call.input(0).amax(tuple(range(2, call.input(0).dim())), keepdim=True)
