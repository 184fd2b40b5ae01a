"""Whether two sets of random samples come from one distribution.

There are two tests. Neither assumes anything of the distribution, and the same seed gives the same answer.

`apart` is Kolmogorov and Smirnov's, on a few statistics of each sample. It sees a smooth shift, as of a crop's size.

`Neighbours` is Schilling's and Henze's, on whole samples. Each is joined to its nearest neighbour in the pool. If the
two sides draw alike, that neighbour is on the same side no more often than chance has it, and the chance is found by
dealing the sides out again. It sees what no statistic was chosen for, as a flip about the wrong axis.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

FALSE_ALARM = 1e-5  # for each statistic
PERMUTATIONS = 20_000  # so equal distributions are told apart once in so many tests, at most
_LEAST_EXCESS = 0.03  # a smaller one may be certain, and is still no more than rounding or ties
_BEYOND_DOUBT = 10  # standard deviations, past which more permutations would change nothing
_MOST_SAMPLES = 1024  # of each side
_DIMENSIONS = 192


def apart(first: np.ndarray, second: np.ndarray, slack: ArrayLike) -> bool:
    """Whether any column's distributions differ, even with one moved by `slack`, which absorbs rounding."""
    critical = math.sqrt(math.log(2 / FALSE_ALARM) / 2 * (1 / len(first) + 1 / len(second)))
    sides = [np.sort(side.reshape(len(side), -1), axis=0).T for side in (first, second)]

    def lead(ahead: np.ndarray, behind: np.ndarray, by: float) -> float:
        shares = np.searchsorted(behind, ahead + by, side="right") / len(behind)
        return float((np.searchsorted(ahead, ahead, side="right") / len(ahead) - shares).max())

    columns = zip(*sides, np.broadcast_to(slack, len(sides[0])), strict=True)
    return any(max(lead(ours, theirs, by), lead(theirs, ours, by)) > critical for ours, theirs, by in columns)


@dataclass(frozen=True)
class Neighbours:
    """The pool holds the first side's samples, then the second's."""

    nearest: np.ndarray  # for each sample, its neighbour's position in the pool
    is_first: np.ndarray
    seed: int

    @property
    def is_across(self) -> np.ndarray:
        return self.is_first != self.is_first[self.nearest]

    @property
    def excess(self) -> float:
        """Of neighbours on the same side, over chance."""
        share = self.is_first.mean()
        return float(2 * share * (1 - share) - self.is_across.mean())

    def differ(self) -> bool:
        if self.excess < _LEAST_EXCESS:
            return False
        generator, seen = np.random.default_rng(self.seed), self.is_across.sum()
        for _ in range(PERMUTATIONS // 500):
            dealt = generator.permuted(np.tile(self.is_first, (500, 1)), axis=1)
            across = (dealt != dealt[:, self.nearest]).sum(axis=1)
            if (across <= seen).any():
                return False
            if seen < across.mean() - _BEYOND_DOUBT * across.std():
                break
        return True


def neighbours(first: np.ndarray, second: np.ndarray, tolerance: float, seed: int) -> Neighbours:
    """Samples that are closer than `tolerance` count as equally close."""
    sides = [side[:_MOST_SAMPLES] for side in (first, second)]
    order = np.random.default_rng(seed).permutation(sum(map(len, sides)))
    pool = np.concatenate([projected(side) for side in sides])[order]
    gaps = np.maximum(distances(pool, pool), tolerance)
    # A tie goes to the next in a random ring, so that the joins don't depend on who is on which side.
    ring = (np.arange(len(pool)) - np.arange(len(pool))[:, None]) % len(pool)
    gaps *= 1 + 1e-6 * ring / len(pool)
    np.fill_diagonal(gaps, np.inf)
    nearest = np.empty(len(pool), int)
    nearest[order] = order[gaps.argmin(axis=1)]
    return Neighbours(nearest, np.arange(len(pool)) < len(sides[0]), seed)


def projected(samples: np.ndarray) -> np.ndarray:
    """Rows whose distances are about those of the samples."""
    rows = np.nan_to_num(samples.reshape(len(samples), -1).astype(np.float32), posinf=0, neginf=0)
    if rows.shape[1] > _DIMENSIONS:
        signs = np.random.default_rng(0).integers(0, 2, (rows.shape[1], _DIMENSIONS), np.int8) * 2 - 1
        rows = rows @ (signs.astype(np.float32) / np.float32(_DIMENSIONS**0.5))
    return rows.astype(np.float64)


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = first - second.mean(axis=0), second - second.mean(axis=0)
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    return np.sqrt(np.maximum(squares, 0))
