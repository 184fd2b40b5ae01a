"""Telling a moving average or a target network by its effect: a table that each step moves towards a weight."""

from typing import Any, Dict, List, Optional, Tuple

import numpy as np

_ELEMENTS = 64
_EPSILON = float(np.finfo(np.float32).eps)


class Follower:
    """One table of a weight's shape, sampled with that weight before each update."""

    def __init__(self, places: List[Any]) -> None:
        self.places = places
        self.is_read = False  # by a loss
        self._last: Optional[Tuple[np.ndarray, np.ndarray]] = None
        self._shares: Dict[int, Tuple[float, float]] = {}  # by update: the share of the gap closed, and its rounding
        self._strayed = 0
        self._began_as_copy = False

    @property
    def is_awaited(self) -> bool:
        """A target network that has not yet shown how often it is renewed."""
        return self.is_read and self._began_as_copy and not self._strayed and len(self._shares) < 2

    def sample(self, update: int, table: np.ndarray, weight: np.ndarray) -> None:
        table, weight = (np.asarray(each).flat[:_ELEMENTS].astype(np.float64) for each in (table, weight))
        if self._last is None:
            self._began_as_copy = bool(weight.any() and (table == weight).all())
        elif (table != self._last[0]).any():
            # The script may average before its optimizer steps, or after.
            fits = [_fit(self._last[0], table, goal) for goal in (weight, self._last[1])]
            found = next((fit for fit in fits if fit is not None), None)
            if found is None:
                self._strayed += 1
            else:
                self._shares[update] = found
        self._last = table, weight

    def described(self) -> Optional[Dict[str, Any]]:
        """None if it doesn't follow the weight. A plain copy that no loss reads is only a snapshot."""
        shares = [(update, share, error) for update, (share, error) in self._shares.items()]
        if self.is_awaited and not shares:
            return {"shares": [], "places": self.places, "is_read": True}
        is_snapshot = all(share > 0.999 for _, share, _ in shares) and not self.is_read
        by_chance = 4 * self._strayed or not self.is_read  # as the first move of a momentum is
        if len(shares) <= by_chance or is_snapshot or min(error / share for _, share, error in shares) > 0.1:
            return None
        return {"shares": shares, "places": self.places, "is_read": self.is_read}


def _fit(before: np.ndarray, after: np.ndarray, goal: np.ndarray) -> Optional[Tuple[float, float]]:
    move, gap = after - before, goal - before
    size, rounding = np.linalg.norm(gap), 2 * _EPSILON * np.linalg.norm(after)
    if not size > 0:
        return None
    share = float(move.dot(gap) / size**2)
    fits = np.linalg.norm(move - share * gap) <= 1e-3 * np.linalg.norm(move) + rounding
    return (share, float(rounding / size)) if fits and 0 < share < 1.001 else None
