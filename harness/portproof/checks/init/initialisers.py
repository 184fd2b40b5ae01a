"""Which initialiser a tensor's starting values came from, and the PyTorch call that does the same."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from portproof.checks.init.distribution import TRUNCATED, Draw

Family = Literal["uniform", "truncated normal", "normal"]

# How much likelier (in logarithms) the values must be under a law, for it to be preferred to Keras's default.
# A small tensor fits many, and then gets the commonest.
_NAMED, _FITTED_UNIFORM, _FITTED_NORMAL, _FITTED_TRUNCATED = 5.0, 9.0, 11.0, 13.0
_FEWEST_FOR_A_FAMILY = 64


@dataclass(frozen=True)
class Law:
    family: Family
    centre: float
    scale: float  # half the width of a uniform; the deviation of a normal, before it is cut at two of them
    rarity: float
    function: str = ""  # in nn.init, if one gives it with no arguments

    def score(self, draw: Draw) -> float:
        """The logarithm of the likelihood, less the law's rarity."""
        cells, count = (draw.cells - self.centre) / self.scale, len(draw.cells)
        reach = {"uniform": 1.0, "truncated normal": 2.0, "normal": math.inf}[self.family]
        if float(cells.abs().max()) > reach * 1.004:  # rounding to bfloat16 may cross the edge by this much
            return -math.inf
        if self.family == "uniform":
            return -count * math.log(2 * self.scale) - self.rarity
        area = self.scale * math.sqrt(2 * math.pi) * math.erf(reach / math.sqrt(2))
        return -count * math.log(area) - float(cells.square().sum()) / 2 - self.rarity


def _laws(draw: Draw, shape: tuple[int, ...]) -> Iterator[Law]:
    if len(shape) > 1:
        fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        for rule, deviation in (("xavier", math.sqrt(2 / (fan_in + fan_out))), ("kaiming", math.sqrt(2 / fan_in))):
            yield Law("uniform", 0, deviation * math.sqrt(3), _NAMED * (rule != "xavier"), f"{rule}_uniform_")
            yield Law("normal", 0, deviation, _NAMED, f"{rule}_normal_")
            yield Law("truncated normal", 0, deviation / TRUNCATED, _NAMED, f"{rule}_normal_")  # Keras's
    middle = float(draw.cells[0] + draw.cells[-1]) / 2 if draw.mean else 0.0
    reach = float((draw.cells - middle).abs().max())
    yield Law("uniform", middle, reach * (1 + 1 / len(draw.cells)), _FITTED_UNIFORM)
    yield Law("normal", draw.mean, float((draw.cells - draw.mean).square().mean().sqrt()), _FITTED_NORMAL)
    yield Law("truncated normal", middle, max(reach / 2, draw.deviation), _FITTED_TRUNCATED)


def _likeliest(draw: Draw, shape: tuple[int, ...]) -> Law:
    return max(_laws(draw, shape), key=lambda law: law.score(draw))


def described(draw: Draw, shape: tuple[int, ...]) -> str:
    if draw.is_constant:
        return "starts at " + " and ".join(f"{value:.3g}" for value in draw.constants)
    if draw.is_orthogonal:
        return "orthogonal"
    family = _likeliest(draw, shape).family if len(draw.cells) >= _FEWEST_FOR_A_FAMILY else "random"
    return f"{family}, mean {draw.mean:.2g}, deviation {draw.deviation:.2g}"


def matching_call(reference: Draw, shape: tuple[int, ...], tensor: str) -> str:
    """PyTorch code that gives a tensor of this shape the reference's distribution."""
    if reference.is_constant:
        values = reference.constants
        if values == [0, 1] and len(shape) == 2:
            return f"nn.init.eye_({tensor})"
        if values == [0, 1] and 4 * int(reference.cells.sum()) == len(reference.cells):
            return f"nn.init.zeros_({tensor}).data.chunk(4)[1].fill_(1)  # the forget gate"
        if len(values) > 1:
            return f"pass  # copy the reference's constants into {tensor}"
        named = {0.0: f"nn.init.zeros_({tensor})", 1.0: f"nn.init.ones_({tensor})"}
        return named.get(values[0], f"nn.init.constant_({tensor}, {values[0]:.6g})")
    if reference.is_orthogonal:
        return f"nn.init.orthogonal_({tensor})"
    law = _likeliest(reference, shape)
    centre, scale = float(f"{law.centre:.3g}"), float(f"{law.scale:.2g}")
    if law.function:
        return f"nn.init.{law.function}({tensor})"
    if law.family == "uniform":
        return f"nn.init.uniform_({tensor}, {centre - scale:.4g}, {centre + scale:.4g})"
    if law.family == "normal":
        return f"nn.init.normal_({tensor}, mean={centre:g}, std={scale:g})"
    bounds = f"a={centre - 2 * scale:.4g}, b={centre + 2 * scale:.4g}"
    return f"nn.init.trunc_normal_({tensor}, mean={centre:g}, std={scale:g}, {bounds})"
