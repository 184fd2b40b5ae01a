"""Whether two weights start from the same distribution, by tests that chance almost never trips."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch

from portproof.report.finding import Histograms

SAMPLE = 8192
_CHANCE = 1e-9  # for each tensor, so that a model of a thousand tensors is still quiet on every seed
# A tensor of a few elements can show only its size. A model has few of them, so each may take a larger chance.
_FEW, _CHANCE_OF_FEW = 16, 1e-6
# Smaller differences are real in a large tensor, but no start is changed by them.
_SHAPE_GAP, _SPREAD_GAP, _CONSTANT_GAP = 0.04, 0.1, 0.01
TRUNCATED = 0.87962566  # the deviation of a standard normal cut at two deviations


@dataclass(frozen=True)
class StartingValues:
    """Some of one tensor's starting values."""

    values: torch.Tensor  # sorted
    gain: float | None  # the length of its rows or columns, if they are orthogonal

    @staticmethod
    def of(tensor: torch.Tensor) -> StartingValues:
        values = tensor.detach().reshape(-1)
        if len(values) > SAMPLE:
            # Evenly spaced, with a step that shares no factor with the size and so favours no row or column.
            step = next(step for step in range(len(values) // SAMPLE, 0, -1) if math.gcd(step, len(values)) == 1)
            values = values[::step]
        return StartingValues(values.double().sort().values, _orthogonal_gain(tensor.detach()))

    @functools.cached_property
    def constants(self) -> list[float]:
        """Its distinct values if they are few, as in a forget gate's bias."""
        distinct = self.values.unique_consecutive()
        return distinct.tolist() if len(distinct) == 1 or 2 * len(distinct) <= min(len(self.values), 8) else []

    @property
    def is_constant(self) -> bool:
        return bool(self.constants)

    @functools.cached_property
    def deviation(self) -> float:
        return float(self.values.std(correction=0))

    @functools.cached_property
    def mean(self) -> float:
        """Zero unless it is clearly not."""
        mean, count = float(self.values.mean()), len(self.values)
        return mean if abs(mean) > (5 + 100 / count) * self.deviation / math.sqrt(count) else 0.0


def gap(reference: StartingValues, port: StartingValues, port_is_random: bool) -> float:
    """How far apart the two are, where 1 is the most that is put down to chance."""
    count = min(len(reference.values), len(port.values))
    if not port.values.isfinite().all():
        return 0.0 if torch.equal(reference.values, port.values) else math.inf
    # One element can't show whether it is random, but a random number is never round.
    first = float(reference.values[0])
    if count == 1 and not math.isclose(first, float(f"{first:.2g}"), rel_tol=1e-7):
        return _size_gap(abs(first), abs(float(port.values[0])), 1)
    if reference.is_constant or port.is_constant:
        if len(reference.constants) != len(port.constants) or (count == 1 and port_is_random):
            return math.inf
        return max(map(_relative_gap, reference.constants, port.constants))
    if reference.gain or port.gain:
        return _relative_gap(reference.gain, port.gain) / 5 if reference.gain and port.gain else math.inf
    gaps = []
    if count < 4 * _FEW:
        sizes = (float(each.values.norm()) for each in (reference, port))
        gaps += [_size_gap(next(sizes), next(sizes), count), _size_gap(reference.deviation, port.deviation, count - 1)]
    if count >= _FEW:
        gaps += [_shape_gap(reference, port, count), _spread_gap(reference, port, count)]
    return max(gaps)


def _relative_gap(reference: float, port: float) -> float:
    return 0.0 if reference == port else abs(port - reference) / max(abs(port), abs(reference)) / _CONSTANT_GAP


def _size_gap(reference: float, port: float, freedom: int) -> float:
    """By Chernoff's bound on the F distribution: a ratio of e^t or more has a chance of at most cosh(t)^-freedom."""
    if not reference or not port:
        return 0.0 if reference == port else math.inf
    chance = _CHANCE_OF_FEW if freedom < _FEW else _CHANCE
    return abs(math.log(port / reference)) / math.acosh(chance ** (-1 / freedom))


def _shape_gap(reference: StartingValues, port: StartingValues, count: int) -> float:
    """Kolmogorov and Smirnov's distance, against Massart's bound on its tail."""
    points = torch.cat([reference.values, port.values])
    shares = [torch.searchsorted(each.values, points, right=True) / len(each.values) for each in (reference, port)]
    return float((shares[0] - shares[1]).abs().max()) / max(_SHAPE_GAP, math.sqrt(math.log(2 / _CHANCE) / count))


def _spread_gap(reference: StartingValues, port: StartingValues, count: int) -> float:
    """That distance is slow to notice a change of scale alone."""
    tails = max(3.0, *(float(((s.values - s.values.mean()) ** 4).mean()) / s.deviation**4 for s in (reference, port)))
    noise = math.sqrt((tails - 1) / (2 * count))
    return abs(math.log(port.deviation / reference.deviation)) / max(_SPREAD_GAP, (6.2 + 30 / count) * noise)


def histograms(reference: StartingValues, port: StartingValues, bins: int = 30) -> Histograms:
    both = torch.cat([reference.values, port.values]).nan_to_num(0, 0, 0)
    edges = torch.histogram(both, bins).bin_edges
    counts = (torch.histogram(half, edges).hist.long().tolist() for half in both.tensor_split([len(reference.values)]))
    return Histograms(tuple(edges.tolist()), *map(tuple, counts))


def _orthogonal_gain(tensor: torch.Tensor) -> float | None:
    """A convolution's kernel counts as a matrix with a row for each output, as it does to both frameworks."""
    if tensor.ndim < 2 or min((matrix := tensor.flatten(1)).shape) < 2:
        return None
    rows = (matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T)[:8].double()
    products = rows @ rows.T
    square = float(products[0, 0])
    is_orthogonal = square > 0 and torch.allclose(products / square, torch.eye(len(rows)).double(), atol=1e-4)
    return math.sqrt(square) if is_orthogonal else None
