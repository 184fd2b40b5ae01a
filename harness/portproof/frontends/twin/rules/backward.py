"""Gradients as operations, which appear in gradient penalties and in custom gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule
from portproof.frontends.twin.rules.convolution import convolve, pool, window
from portproof.frontends.twin.rules.images import resized
from portproof.frontends.twin.rules.indexing import strided

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# Of the upstream gradient and the forward operation's input; for ELU and SELU, its result.
_FROM_UPSTREAM: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "EluGrad": lambda upstream, y: torch.where(y < 0, upstream * (y + 1), upstream),
    "Relu6Grad": lambda upstream, x: upstream * ((x > 0) & (x < 6)),
    "ReluGrad": lambda upstream, x: upstream * (x > 0),
    "SeluGrad": lambda upstream, y: upstream * torch.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE),
    "SoftplusGrad": lambda upstream, x: upstream * torch.sigmoid(x),
    "SoftsignGrad": lambda upstream, x: upstream / (1 + x.abs()).square(),
}
# Of the forward operation's result and the upstream gradient.
_FROM_RESULT: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "ReciprocalGrad": lambda y, upstream: -upstream * y.square(),
    "RsqrtGrad": lambda y, upstream: upstream * -0.5 * y**3,
    "SigmoidGrad": lambda y, upstream: upstream * y * (1 - y),
    "SqrtGrad": lambda y, upstream: upstream * 0.5 / y,
    "TanhGrad": lambda y, upstream: upstream * (1 - y.square()),
}


@rule(*_FROM_UPSTREAM, *_FROM_RESULT)
def elementwise_gradient(call: Call) -> torch.Tensor:
    return (_FROM_UPSTREAM | _FROM_RESULT)[call.operation.type](*call.tensors())


@rule("LeakyReluGrad")
def leaky_relu_gradient(call: Call) -> torch.Tensor:
    upstream, x = call.tensors()
    return torch.where(x > 0, upstream, upstream * call["alpha"])


@rule("BiasAddGrad")
def bias_gradient(call: Call) -> torch.Tensor:
    upstream = call.channels_first(call.tensor())
    return upstream.sum([0, *range(2, upstream.ndim)])


@rule("BroadcastGradientArgs", direct=True)
def broadcast_axes(call: Call) -> list[np.ndarray]:
    shapes = call.ints(0), call.ints(1)
    rank = max(map(len, shapes))
    if shapes[0] == shapes[1]:
        return [np.zeros(0, np.int32)] * 2
    return [np.flatnonzero(np.equal([1] * (rank - len(shape)) + shape, 1)).astype(np.int32) for shape in shapes]


@rule("ConcatOffset", direct=True)
def concatenation_offsets(call: Call) -> list[np.ndarray]:
    shapes = np.array([call.ints(position) for position in range(1, len(call.values))])
    offsets = np.zeros_like(shapes)
    offsets[1:, call.integer(0)] = np.cumsum(shapes[:-1, call.integer(0)])
    return list(offsets)


@rule("StridedSliceGrad")
def slice_gradient(call: Call) -> torch.Tensor:
    shape, upstream = call.ints(0), call.tensor(4)
    positions = strided(call, torch.arange(math.prod(shape)).reshape(shape)).reshape(-1)
    return upstream.new_zeros(math.prod(shape)).index_add(0, positions, upstream.reshape(-1)).reshape(shape)


def _pulled_back(
    forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, upstream: torch.Tensor
) -> torch.Tensor:
    """For an operation whose gradient doesn't vary with `x`, or only in steps."""
    differentiable = torch.is_grad_enabled() and upstream.requires_grad
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(forward(x), x, upstream, create_graph=differentiable)[0]


@rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")
def kernel_gradient(call: Call) -> torch.Tensor:
    """A convolution too, of the input by the upstream gradient, in which the batch takes the channels' part."""
    x, sizes, upstream = call.channels_first(call.tensor(0)), call.ints(1), call.channels_first(call.tensor(2))
    shape = window(call, x.shape[2:], sizes[:-2])
    groups = x.shape[1] if call.operation.type.startswith("Depthwise") else x.shape[1] // sizes[-2]
    x = x.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    found = convolve(replace(shape, stride=shape.dilation, dilation=shape.stride), x, upstream.transpose(0, 1))
    for axis, size in enumerate(sizes[:-2], 2):
        found = found.narrow(axis, 0, size)
    return found.permute(*range(2, found.ndim), 0, 1).reshape(sizes)


@rule("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3", direct=True)
def batch_norm_gradient(call: Call) -> list[torch.Tensor | None]:
    upstream, x = (call.channels_first(call.tensor(position)) for position in (0, 1))
    axes, each = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    if call["is_training"]:
        variance, mean = torch.var_mean(x, axes, correction=0)
    else:
        mean, variance = call.tensors(slice(3, 5))
    factor = (variance + call["epsilon"]).rsqrt().reshape(each)
    normal, passed = (x - mean.reshape(each)) * factor, upstream
    if call["is_training"]:
        passed = upstream - upstream.mean(axes, True) - normal * (upstream * normal).mean(axes, True)
    to_input = call.as_given(passed * factor * call.tensor(2).reshape(each))
    return [to_input, (upstream * normal).sum(axes), upstream.sum(axes), None, None]


@rule("MaxPoolGrad", "MaxPool3DGrad")
def max_pool_gradient(call: Call) -> torch.Tensor:
    return _pulled_back(lambda x: pool(call, x), call.tensor(0), call.tensor(2))


@rule("AvgPoolGrad", "AvgPool3DGrad")
def average_pool_gradient(call: Call) -> torch.Tensor:
    upstream = call.tensor(1)
    return _pulled_back(lambda x: pool(call, x), upstream.new_zeros(call.ints(0)), upstream)


@rule("ResizeBilinearGrad", "ResizeNearestNeighborGrad")
def resize_gradient(call: Call) -> torch.Tensor:
    # TensorFlow passes no second gradient through a resize.
    upstream = call.tensor().detach()
    size = call.ints(1) if "Nearest" in call.operation.type else call.tensor(1).shape[1:3]
    x = upstream.new_zeros(upstream.shape[0], *size, upstream.shape[3])
    return _pulled_back(lambda x: resized(call, x, list(upstream.shape[1:3])), x, upstream)
