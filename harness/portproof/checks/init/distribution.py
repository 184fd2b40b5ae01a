"""Whether two weights start from the same distribution, by tests that chance almost never trips."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch

from portproof.report.finding import Histograms

SAMPLE = 8192
_FEWEST = 16  # below this, two random tensors can't be told apart
_CHANCE = 1e-9  # for each tensor, so that a model of a thousand tensors is still quiet on every seed
# Smaller differences are real in a large tensor, but no start is changed by them.
_SHAPE_GAP, _SPREAD_GAP = 0.04, 0.1
TRUNCATED = 0.87962566  # the deviation of a standard normal cut at two deviations


@dataclass(frozen=True)
class Draw:
    """A sample of one tensor's starting values."""

    cells: torch.Tensor  # sorted
    is_orthogonal: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> Draw:
        cells = tensor.detach().reshape(-1)
        if len(cells) > SAMPLE:
            # Evenly spaced, with a step that shares no factor with the size and so favours no row or column.
            step = next(step for step in range(len(cells) // SAMPLE, 0, -1) if math.gcd(step, len(cells)) == 1)
            cells = cells[::step]
        return Draw(cells.double().sort().values, _is_orthogonal(tensor.detach()))

    @functools.cached_property
    def is_constant(self) -> bool:
        """Also true of a few constants side by side, as in a forget gate's bias."""
        distinct = len(self.cells.unique_consecutive())
        return distinct == 1 or 2 * distinct <= min(len(self.cells), 8)

    @property
    def constants(self) -> list[float]:
        return self.cells.unique_consecutive().tolist()

    @functools.cached_property
    def deviation(self) -> float:
        return float(self.cells.std(correction=0))

    @functools.cached_property
    def mean(self) -> float:
        """Zero unless it is clearly not."""
        mean = float(self.cells.mean())
        count = len(self.cells)
        return mean if abs(mean) > (5 + 100 / count) * self.deviation / math.sqrt(count) else 0.0


def differ(reference: Draw, port: Draw, port_is_random: bool) -> bool:
    count = min(len(reference.cells), len(port.cells))
    if count == 1:
        # One cell can't show whether it was drawn, but a draw is never a round number.
        first, second = float(reference.cells[0]), float(port.cells[0])
        is_round = math.isclose(first, float(f"{first:.2g}"), rel_tol=1e-7)
        return is_round and (port_is_random or not math.isclose(first, second, rel_tol=1e-4))
    if reference.is_constant and port.is_constant:
        first_values, second_values = reference.cells.unique_consecutive(), port.cells.unique_consecutive()
        return first_values.shape != second_values.shape or not torch.allclose(first_values, second_values, rtol=1e-2)
    if reference.is_constant != port.is_constant or reference.is_orthogonal != port.is_orthogonal:
        return True
    if count < _FEWEST:
        return False
    # Kolmogorov and Smirnov's distance, against Massart's bound on its tail.
    points = torch.cat([reference.cells, port.cells])
    shares = [torch.searchsorted(draw.cells, points, right=True) / len(draw.cells) for draw in (reference, port)]
    if float((shares[0] - shares[1]).abs().max()) > max(_SHAPE_GAP, math.sqrt(math.log(2 / _CHANCE) / count)):
        return True
    # That distance is slow to notice a change of scale alone.
    tails = max(3.0, *(float(((d.cells - d.cells.mean()) ** 4).mean()) / d.deviation**4 for d in (reference, port)))
    noise = math.sqrt((tails - 1) / (2 * count))
    return abs(math.log(port.deviation / reference.deviation)) > max(_SPREAD_GAP, (6.2 + 30 / count) * noise)


def histograms(reference: Draw, port: Draw, bins: int = 30) -> Histograms:
    both = torch.cat([reference.cells, port.cells]).nan_to_num(0, 0, 0)
    edges = torch.histogram(both, bins).bin_edges
    counts = (torch.histogram(half, edges).hist.long().tolist() for half in both.tensor_split([len(reference.cells)]))
    return Histograms(tuple(edges.tolist()), *map(tuple, counts))


def _is_orthogonal(tensor: torch.Tensor) -> bool:
    if tensor.ndim != 2 or min(tensor.shape) < 3:
        return False
    rows = (tensor if tensor.shape[0] <= tensor.shape[1] else tensor.T)[:8].double()
    products = rows @ rows.T
    return bool(products[0, 0] > 0) and torch.allclose(
        products / products[0, 0], torch.eye(len(rows)).double(), atol=1e-4
    )
