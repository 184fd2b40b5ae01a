"""Which pixels TensorFlow's resizes read along one axis, and with what weights.

Positions are computed in float32, as TensorFlow computes them: rounding decides which pixel is the nearest.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

# ResizeBicubic looks its weights up in a table of this many steps.
_CUBIC_STEPS = 1024
_HALF = np.float32(0.5)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _mitchell(distance: np.ndarray) -> np.ndarray:
    near = (7 / 6 * distance - 2) * distance**2 + 8 / 9
    far = ((-7 / 18 * distance + 2) * distance - 10 / 3) * distance + 16 / 9
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _lanczos(radius: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda distance: np.where(distance > radius, 0, np.sinc(distance) * np.sinc(distance / radius))


_KERNELS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "bilinear": lambda distance: np.maximum(1 - distance, 0),
    "bicubic": lambda distance: _cubic(distance, -0.5),
    "box": lambda distance: np.where(distance < 0.5, 1, np.where(distance == 0.5, 0.5, 0)),
    "gaussian": lambda distance: np.where(distance >= 1.5, 0, np.exp(-2 * distance**2)),
    "lanczos1": _lanczos(1),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "mitchellcubic": _mitchell,
}


def _scale(have: int, wanted: int, centres: str) -> np.float32:
    corners = centres == "corners" and wanted > 1
    return np.float32(have - corners) / np.float32(wanted - corners)


def nearest_sources(have: int, wanted: int, centres: str) -> np.ndarray:
    pixels = np.arange(wanted, dtype=np.float32)
    positions = (pixels + _HALF if centres == "half_pixel" else pixels) * _scale(have, wanted, centres)
    return np.floor(positions + _HALF if centres == "corners" else positions).astype(np.int64).clip(0, have - 1)


def weights(have: int, wanted: int, method: str, centres: str, antialias: bool) -> np.ndarray:
    """The (wanted, have) matrix that resizes one axis."""
    scale, pixels = _scale(have, wanted, centres), np.arange(wanted, dtype=np.float32)
    if method == "area":
        return _area(have, pixels * scale, (pixels + 1) * scale)
    positions = (pixels + _HALF) * scale - _HALF if centres == "half_pixel" else pixels * scale
    positions = positions.astype(np.float64)[:, None]
    if antialias or method not in ("bilinear", "bicubic"):
        matrix = _KERNELS[method](np.abs(np.arange(have) - positions) / (max(scale, 1) if antialias else 1))
        return matrix / matrix.sum(1, keepdims=True)
    sources = np.floor(positions) + np.arange(-1, 3)
    if method == "bilinear":
        return _gathered(have, sources, _KERNELS[method](np.abs(sources - positions)))
    distances = np.abs(sources - np.rint(positions * _CUBIC_STEPS) / _CUBIC_STEPS)
    if centres != "half_pixel":
        return _gathered(have, sources, _cubic(distances, -0.75))
    inside = _cubic(distances, -0.5) * ((sources >= 0) & (sources < have))
    return _gathered(have, sources, inside / inside.sum(1, keepdims=True))


def _area(have: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    if not ends[0]:  # a single pixel, with its corners aligned
        return np.ones((len(starts), 1))
    sources = np.arange(int(np.ceil(ends[-1])))[None].repeat(len(starts), 0)
    overlap = np.minimum(ends[:, None], sources + 1) - np.maximum(starts[:, None], sources)
    return _gathered(have, sources, np.maximum(overlap, 0) / float(ends[0]))


def _gathered(have: int, sources: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """A pixel beyond the edge reads the edge."""
    matrix = np.zeros((len(sources), have))
    np.add.at(matrix, (np.arange(len(sources))[:, None], sources.clip(0, have - 1).astype(np.int64)), shares)
    return matrix
