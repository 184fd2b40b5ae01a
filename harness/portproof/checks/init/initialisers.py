"""Which initialiser a tensor's starting values came from, and the PyTorch call that does the same."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from portproof.checks.init.distribution import TRUNCATED, StartingValues

Family = Literal["uniform", "truncated normal", "normal"]

# How much likelier (in logarithms) the values must be under a law, for it to be preferred to Keras's default.
# A small tensor fits many, and then gets the commonest.
_NAMED, _RARE, _FITTED_UNIFORM, _FITTED_NORMAL, _FITTED_TRUNCATED = 5.0, 8.0, 9.0, 11.0, 13.0
_FEWEST_FOR_A_FAMILY = 64


@dataclass(frozen=True)
class Law:
    family: Family
    centre: float
    scale: float  # half the width of a uniform; the deviation of a normal, before it is cut at two of them
    rarity: float
    call: str = ""  # of nn.init, with {} for the tensor, if one gives it from the tensor's shape

    def score(self, sample: StartingValues) -> float:
        """The logarithm of the likelihood, less the law's rarity."""
        values, count = (sample.values - self.centre) / self.scale, len(sample.values)
        reach = {"uniform": 1.0, "truncated normal": 2.0, "normal": math.inf}[self.family]
        if float(values.abs().max()) > reach * 1.004:  # rounding to bfloat16 may cross the edge by this much
            return -math.inf
        if self.family == "uniform":
            return -count * math.log(2 * self.scale) - self.rarity
        area = self.scale * math.sqrt(2 * math.pi) * math.erf(reach / math.sqrt(2))
        return -count * math.log(area) - float(values.square().sum()) / 2 - self.rarity


def _laws(sample: StartingValues, shape: tuple[int, ...]) -> Iterator[Law]:
    if len(shape) > 1:
        fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        for rule, options, variance, rarity in (
            ("xavier", "", 2 / (fan_in + fan_out), _NAMED),
            ("kaiming", "", 2 / fan_in, _NAMED),
            ("kaiming", ', mode="fan_out"', 2 / fan_out, _RARE),  # Keras's He, for a depthwise kernel
            ("kaiming", ', nonlinearity="linear"', 1 / fan_in, _RARE),  # LeCun's
        ):
            uniform, normal = (f"{rule}_{family}_({{}}{options})" for family in ("uniform", "normal"))
            yield Law("uniform", 0, math.sqrt(3 * variance), rarity * (rule != "xavier"), uniform)
            yield Law("normal", 0, math.sqrt(variance), rarity, normal)
            yield Law("truncated normal", 0, math.sqrt(variance) / TRUNCATED, rarity, normal)  # Keras's
    middle = float(sample.values[0] + sample.values[-1]) / 2 if sample.mean else 0.0
    reach = float((sample.values - middle).abs().max())
    yield Law("uniform", middle, reach * (1 + 1 / len(sample.values)), _FITTED_UNIFORM)
    yield Law("normal", sample.mean, float((sample.values - sample.mean).square().mean().sqrt()), _FITTED_NORMAL)
    yield Law("truncated normal", middle, max(reach / 2, sample.deviation), _FITTED_TRUNCATED)


def _likeliest(sample: StartingValues, shape: tuple[int, ...]) -> Law:
    return max(_laws(sample, shape), key=lambda law: law.score(sample))


def described(sample: StartingValues, shape: tuple[int, ...]) -> str:
    if sample.is_constant:
        return "starts at " + " and ".join(f"{value:.3g}" for value in sample.constants)
    if sample.gain:
        return f"orthogonal, gain {sample.gain:.3g}"
    family = _likeliest(sample, shape).family if len(sample.values) >= _FEWEST_FOR_A_FAMILY else "random"
    return f"{family}, mean {sample.mean:.2g}, deviation {sample.deviation:.2g}"


def matching_call(reference: StartingValues, shape: tuple[int, ...]) -> str:
    """PyTorch code that gives a tensor of this shape, written {}, the reference's distribution."""
    constants = reference.constants
    if len(constants) == 1:
        named = {0.0: "nn.init.zeros_({})", 1.0: "nn.init.ones_({})"}
        return named.get(constants[0], f"nn.init.constant_({{}}, {constants[0]:.6g})")
    if len(constants) == 2 and constants[0] == 0 and reference.gain and len(shape) == 2:
        return "nn.init.eye_({})" + f".data.mul_({constants[1]:.6g})" * (constants[1] != 1)
    if len(constants) == 2 and len(shape) == 1 and 4 * int((reference.values == constants[1]).sum()) == shape[0]:
        rest = f"nn.init.constant_({{}}, {constants[0]:.6g})" if constants[0] else "nn.init.zeros_({})"
        return f"{rest}.data.chunk(4)[1].fill_({constants[1]:.6g})  # the forget gate"
    if constants:
        return "pass  # copy the reference's constants into {}"
    if reference.gain:
        gain = f"{reference.gain:.4g}"
        return "nn.init.orthogonal_({})" if gain == "1" else f"nn.init.orthogonal_({{}}, gain={gain})"
    law = _likeliest(reference, shape)
    centre, scale = float(f"{law.centre:.3g}"), float(f"{law.scale:.2g}")
    if law.call:
        return f"nn.init.{law.call}"
    if law.family == "uniform":
        return f"nn.init.uniform_({{}}, {centre - scale:.4g}, {centre + scale:.4g})"
    if law.family == "normal":
        return f"nn.init.normal_({{}}, mean={centre:g}, std={scale:g})"
    bounds = f"a={centre - 2 * scale:.4g}, b={centre + 2 * scale:.4g}"
    return f"nn.init.trunc_normal_({{}}, mean={centre:g}, std={scale:g}, {bounds})"


@functools.lru_cache(maxsize=64)
def result_of(call: str, shape: tuple[int, ...]) -> StartingValues:
    """What a call of `matching_call`'s gives when it is run as printed."""
    tensor = torch.full(shape, math.nan)
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        exec(call.format("tensor"), {"nn": torch.nn, "tensor": tensor})
    return StartingValues.of(tensor)
