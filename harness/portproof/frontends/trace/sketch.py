"""A few numbers that stand for a large array in a lock."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass

import numpy as np

from portproof_shared.probes import POOL_SIZE

_LEVELS = 64
_SAMPLES = 64
_LOOKED_AT = 2**18


@dataclass(frozen=True)
class Sketch:
    """Of a weight: enough to tell its initialiser, and whether a port has loaded the same values."""

    shape: list[int]
    seed: int  # equal for equal weights, so that clones stay clones
    gain: float | None  # the length of its rows or columns, if they are orthogonal
    levels: np.ndarray  # the means of equal shares of its sorted values
    samples: np.ndarray  # its values at `_positions`, if it was loaded

    @staticmethod
    def of(weight: np.ndarray, is_loaded: bool) -> Sketch:
        flat = weight.reshape(-1)
        ordered = np.sort(flat[_positions(flat.size, _LOOKED_AT)])
        levels = np.array([share.mean(dtype=np.float64) for share in np.array_split(ordered, _LEVELS)], np.float32)
        samples = flat[_positions(flat.size, _SAMPLES * is_loaded)]
        return Sketch(list(weight.shape), zlib.crc32(flat.data), _gain(weight), levels, samples)

    def known(self) -> np.ndarray:
        """NaN wherever the weight's own value was not kept."""
        return self._with_samples(np.full(self.shape, np.nan, self.samples.dtype))

    def lookalike(self) -> np.ndarray:
        """Values of the weight's distribution."""
        random, size = np.random.RandomState(self.seed), math.prod(self.shape)
        if self.gain is None:
            order = random.permutation(min(size, POOL_SIZE))
            values = np.resize(self.levels[order * _LEVELS // len(order)], size)
        else:
            rows, columns = size // self.shape[-1], self.shape[-1]
            basis, triangle = np.linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))
            values = self.gain * basis * np.sign(np.diag(triangle))
            values = values if rows >= columns else values.T
        return self._with_samples(np.ascontiguousarray(values, self.samples.dtype).reshape(self.shape))

    def _with_samples(self, values: np.ndarray) -> np.ndarray:
        values.reshape(-1)[_positions(values.size, len(self.samples))] = self.samples
        return values


def _positions(size: int, count: int) -> np.ndarray:
    return np.arange(min(size, count), dtype=np.int64) * 2654435761 % size  # a prime, so none comes twice


def _gain(weight: np.ndarray) -> float | None:
    matrix = weight.reshape(-1, weight.shape[-1])
    if min(matrix.shape) < 2:
        return None
    vectors = (matrix.T if len(matrix) >= matrix.shape[1] else matrix)[:8].astype(np.float64)
    products = vectors @ vectors.T
    is_orthogonal = products[0, 0] > 0 and np.allclose(products / products[0, 0], np.eye(len(vectors)), atol=1e-4)
    return float(np.float32(math.sqrt(products[0, 0]))) if is_orthogonal else None


def binned(uniform: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Dropout asks only on which side of its rate a random number lies. The middle of that side compresses well."""
    edges = np.unique(np.concatenate([[0, 1], thresholds]).astype(uniform.dtype))
    return ((edges[:-1] + edges[1:]) / 2)[np.searchsorted(edges, uniform, side="right") - 1]
