"""Operations on each element by itself."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from portproof.frontends.twin.call import Call, unrecorded
from portproof.frontends.twin.registry import rule

_UNARY: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "BesselI0e": torch.special.i0e,
    "BesselI1e": torch.special.i1e,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Digamma": torch.digamma,
    "Elu": F.elu,
    "Erf": torch.erf,
    "Erfc": torch.erfc,
    "Erfinv": torch.erfinv,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "Inv": torch.reciprocal,
    "Invert": torch.bitwise_not,
    "IsFinite": torch.isfinite,
    "IsInf": torch.isinf,
    "IsNan": torch.isnan,
    "Lgamma": torch.lgamma,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "LogicalNot": torch.logical_not,
    "Ndtri": torch.special.ndtri,
    "Neg": torch.neg,
    "Reciprocal": torch.reciprocal,
    "Relu": F.relu,
    "Relu6": F.relu6,
    "Rint": torch.round,
    "Round": torch.round,
    "Rsqrt": torch.rsqrt,
    "Selu": F.selu,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": torch.sqrt,
    "Square": torch.square,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
}
# These take a Python number on either side.
_ARITHMETIC: dict[str, Callable[[Any, Any], torch.Tensor]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Equal": operator.eq,
    "FloorMod": operator.mod,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "LeftShift": operator.lshift,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Mul": operator.mul,
    "NotEqual": operator.ne,
    "Pow": operator.pow,
    "RealDiv": operator.truediv,
    "RightShift": operator.rshift,
    "SquaredDifference": lambda x, y: torch.square(x - y),
    "Sub": operator.sub,
}
_BINARY: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "Atan2": torch.atan2,
    "Cross": torch.linalg.cross,
    # TensorFlow floors the rounded quotient: 1 // 0.1 is 10, and to PyTorch 9.
    "FloorDiv": lambda x, y: (x / y).floor() if x.is_floating_point() else torch.div(x, y, rounding_mode="floor"),
    "LogicalAnd": torch.logical_and,
    "LogicalOr": torch.logical_or,
    "Mod": torch.fmod,
    "MulNoNan": lambda x, y: torch.where(y == 0, 0, x) * y,
    "TruncateDiv": functools.partial(torch.div, rounding_mode="trunc"),
    "TruncateMod": torch.fmod,
    "Xdivy": lambda x, y: x / torch.where(x == 0, 1, y),
    "Xlog1py": torch.special.xlog1py,
    "Xlogy": torch.xlogy,
}


@rule(*_UNARY)
def unary(call: Call) -> torch.Tensor:
    return _UNARY[call.operation.type](call.tensor())


@rule(*_ARITHMETIC)
def arithmetic(call: Call) -> torch.Tensor:
    return _ARITHMETIC[call.operation.type](*call.operands())


@rule(*_BINARY)
def binary(call: Call) -> torch.Tensor:
    return _BINARY[call.operation.type](*call.tensors())


@rule("Div")
def divide(call: Call) -> torch.Tensor:
    x, y = call.tensors()
    return x / y if x.is_floating_point() or x.is_complex() else torch.div(x, y, rounding_mode="trunc")


@rule("DivNoNan")
def divide_or_zero(call: Call) -> torch.Tensor:
    if call.is_known(1) and call.values[1].all():
        return operator.truediv(*call.operands())
    x, y = call.tensors()
    # The inner `where` keeps the gradient finite.
    return torch.where(y == 0, 0, x / torch.where(y == 0, 1, y))


def _extreme(x: Any, y: Any, is_maximum: bool) -> torch.Tensor:
    with unrecorded():
        is_tied = torch.result_type(x, y).is_floating_point and bool(torch.any(x == y))
    if is_tied:  # the first operand gets the whole gradient, where PyTorch would share it
        return torch.where(x < y if is_maximum else x > y, y, x)
    if not isinstance(x, torch.Tensor):
        x, y = y, x
    if is_maximum:
        return torch.maximum(x, y) if isinstance(y, torch.Tensor) else x.clamp(min=y)  # type: ignore[no-any-return]
    return torch.minimum(x, y) if isinstance(y, torch.Tensor) else x.clamp(max=y)  # type: ignore[no-any-return]


@rule("Maximum", "Minimum")
def extreme(call: Call) -> torch.Tensor:
    if call.get("nan_blind") and call.is_known(0):
        return (torch.fmax if call.operation.type == "Maximum" else torch.fmin)(call.tensor(1), call.tensor(0))
    return _extreme(*call.operands(), call.operation.type == "Maximum")


@rule("ClipByValue")
def clip(call: Call) -> torch.Tensor:
    return _extreme(_extreme(call.tensor(), call.operand(2), False), call.operand(1), True)


@rule("LeakyRelu")
def leaky_relu(call: Call) -> torch.Tensor:
    return F.leaky_relu(call.tensor(), call["alpha"])


@rule("AddN", "AccumulateNV2")
def add_all(call: Call) -> torch.Tensor:
    return functools.reduce(operator.add, call.tensors())


@rule("BiasAdd", "BiasAddV1")
def add_bias(call: Call) -> torch.Tensor:
    x, bias = call.tensors()
    return x + (bias.reshape(-1, *[1] * (x.ndim - 2)) if call.get("data_format") == "NCHW" else bias)


@rule("Select", "SelectV2")
def select(call: Call) -> torch.Tensor:
    condition, chosen, other = call.tensors()
    if call.operation.type == "Select" and condition.ndim == 1:
        condition = condition.reshape(-1, *[1] * (chosen.ndim - 1))
    if call.is_known(0) and condition.ndim == 0 and chosen.shape == other.shape:
        return chosen if call.plain(0) else other
    return torch.where(condition, chosen, other)


@rule("Cast")
def cast(call: Call) -> torch.Tensor:
    x, dtype = call.tensor(), call.dtype("DstT")
    return (x.real if x.is_complex() and not dtype.is_complex else x).to(dtype)


@rule("StopGradient", "PreventGradient")
def stop_gradient(call: Call) -> torch.Tensor:
    return call.tensor().detach()
