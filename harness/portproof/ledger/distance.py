"""How far one array is from another: the measure behind every entry of the ledger."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

# The worst of a million roundings is several times their mean, so one element may be this much further off.
_ELEMENT_SLACK = 10
# A value from here on may be a mask's fill, and sets no scale for the others.
_HUGE = 1e3


def distance(port: ArrayLike, reference: ArrayLike, scale: float = 0.0) -> float:
    """The relative error by norm, or by its worst element if that is larger.

    `scale` is the least root mean square to divide by, for a quantity that may be zero in theory. The result is
    infinite for other shapes, and where only the port is not finite. It is NaN where the reference leaves it open.
    """
    ours, theirs = np.asarray(port), np.asarray(reference)
    if ours.shape != theirs.shape:
        return math.inf
    if not {ours.dtype.kind, theirs.dtype.kind} & set("fc"):
        return float(np.mean(ours != theirs)) if ours.size else 0.0
    kind = np.result_type(ours, theirs, np.float64)
    ours, theirs = ours.astype(kind).ravel(), theirs.astype(kind).ravel()
    finite = np.isfinite(theirs)
    if finite.all():
        return _finite_distance(ours, theirs, scale)
    infinite = np.isinf(theirs)
    if (ours[infinite] != theirs[infinite]).any():
        return math.inf
    is_open = np.isnan(theirs).all() or not np.isnan(ours[np.isnan(theirs)]).all()
    return math.nan if is_open else _finite_distance(ours[finite], theirs[finite], scale)


def _finite_distance(ours: np.ndarray, theirs: np.ndarray, scale: float) -> float:
    gaps, sizes = np.abs(ours - theirs), np.abs(theirs)
    if not np.isfinite(gaps).all():
        return math.inf
    if not gaps.any():
        return 0.0
    whole = max(root_mean_square(sizes), scale)
    if not whole:
        return 1.0
    ordinary = sizes[sizes < _HUGE]
    usual = min(whole, max(root_mean_square(ordinary), 1.0)) if ordinary.size else whole
    return max(root_mean_square(gaps) / whole, float((gaps / np.maximum(sizes, usual)).max()) / _ELEMENT_SLACK)


def root_mean_square(values: ArrayLike) -> float:
    sizes = np.abs(np.asarray(values), dtype=np.float64)
    largest = float(sizes.max(initial=0.0))
    # Scaled first: the square of a fill such as finfo.min overflows.
    return largest * math.sqrt(float(np.mean((sizes / largest) ** 2))) if 0 < largest < math.inf else largest
