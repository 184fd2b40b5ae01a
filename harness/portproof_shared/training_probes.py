"""Made-up gradients and weights, and how to read what a training step did with them. NumPy only."""

import functools
import itertools
import zlib
from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, Tuple

import numpy as np

Arrays = Dict[str, np.ndarray]
Description = Dict[str, Any]  # as a trace stores it
# (weights, gradient, rate) -> new weights, by an optimizer that starts with no state
Update = Callable[[np.ndarray, np.ndarray, float], np.ndarray]

QUIET_GRADIENT, LOUD_GRADIENT = 2.0**-20, 2.0**20
QUIET_WEIGHT, LOUD_WEIGHT = 2.0**-12, 4.0
EVERY_STEP_UP_TO = 64
LAST_STEP = 10**6
GRADIENT_SIZES = 10.0 ** np.arange(-9, 3)
NOTHING_AROUND = {"scale": 1.0, "coupled": 0.0, "decay": 0.0}


def pattern(name: str, shape: Sequence[int]) -> np.ndarray:
    """Values near 1 in size, different for each weight. Tiled, since 25 million random numbers would take a second."""
    size, index = int(np.prod(shape, dtype=np.int64)), zlib.crc32(name.encode("utf-8"))
    values = np.random.RandomState(index).standard_normal(min(size, 4099))
    values += 0.1 * np.sign(values)
    return np.resize((values * (1 + index * 0.618 % 1)).astype(np.float32), tuple(shape))


def positions(size: int) -> np.ndarray:
    """The elements of a weight that are looked at."""
    return np.arange(size) if size <= 256 else np.arange(256, dtype=np.int64) * 1000003 % size


def thinned(values: np.ndarray, most: int) -> np.ndarray:
    """Of `positions`, or of the values there: those that a lock keeps. An odd step favours no column."""
    return values[:: -(-len(values) // most) | 1]


def sampled(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1)[positions(values.size)].astype(np.float64)


def fixed_sample(kind: str, rows: Any) -> Any:
    """What takes the place of random numbers in a step, given the numbers of the rows as floats.

    It depends on the row alone, so it is the same in every layout. A uniform one is high, so dropout keeps all.
    """
    share = (rows * 7 + 3) % 11 / 11 + 0.04
    return {"uniform": 0.91 + 0.08 * share, "share": share}.get(kind, 3 * share - 1.5)


def close(a: np.ndarray, b: np.ndarray, tolerance: float = 1e-4) -> bool:
    return bool(np.linalg.norm(np.ravel(a - b)) <= tolerance * np.linalg.norm(np.ravel(b)))


def proportion(values: np.ndarray, of: np.ndarray, tolerance: float = 1e-4) -> Optional[float]:
    """The factor that makes `values` of `of`, if there is one."""
    factor = float(values.dot(of) / max(of.dot(of), 1e-300))
    return factor if close(values, factor * of, tolerance) else None


def rounded(value: float, digits: int) -> float:
    return float("{:.{}g}".format(value, digits))


def clipping(
    given: Arrays, arrived: Dict[str, List[np.ndarray]], norms: Dict[str, float]
) -> Tuple[Dict[str, Any], Arrays]:
    """By weight: None, or a kind ("value", "norm" or "other") and a limit. Weights under one norm share a `set`.

    `arrived` has each weight's readings: a decay may be added to the gradient after the clipping, or before. The
    reading that fits is returned too.
    """
    clips: Dict[str, Any] = {}
    fitting = {name: readings[0] for name, readings in arrived.items()}
    scaled = []
    for name, readings in arrived.items():
        clips[name] = {"kind": "other"}
        for values in readings:
            factor, largest = proportion(values, given[name]), np.abs(values).max()
            if factor is not None and abs(factor - 1) < 1e-3:
                clips[name] = None
            elif factor is not None and factor > 0:
                scaled.append((factor, name, factor * norms[name]))
            elif largest > 0 and close(values, np.clip(given[name], -largest, largest)):
                clips[name] = {"kind": "value", "limit": rounded(largest, 4)}
            else:
                continue
            fitting[name] = values
            break
    for number, members in enumerate(_clipped_together(scaled)):
        limit = rounded(float(np.linalg.norm([norm for _, _, norm in members])), 4)
        clips.update((name, {"kind": "norm", "limit": limit, "set": number}) for _, name, _ in members)
    return clips, fitting


def _clipped_together(scaled: List[Tuple[float, str, float]]) -> List[List[Tuple[float, str, float]]]:
    """Gradients under one norm shrink by one factor; those clipped apart come out with one norm instead."""
    runs: List[List[Tuple[float, str, float]]] = []
    for entry in sorted(scaled):
        if runs and entry[0] < runs[-1][-1][0] * (1 + 2e-5):
            runs[-1].append(entry)
        else:
            runs.append([entry])
    sets = []
    for run in runs:
        apart = all(abs(norm / run[0][2] - 1) < 1e-4 for _, _, norm in run)
        sets.extend([[entry] for entry in run] if apart else [run])
    return sets


def constraint(values: np.ndarray, quiet_after: np.ndarray, loud_after: np.ndarray) -> Optional[Description]:
    """None, or the kind ("range", "norm" or "other") of what made these two of the quiet and loud pattern."""
    kept = [
        proportion(sampled(after), size * sampled(values))
        for size, after in ((QUIET_WEIGHT, quiet_after), (LOUD_WEIGHT, loud_after))
    ]
    if all(share is not None and 0.9 < share < 1 + 1e-6 for share in kept):
        return None
    quiet, loud = QUIET_WEIGHT * values, LOUD_WEIGHT * values
    for guess in _guesses(quiet, loud, quiet_after, loud_after):
        # Keras adds 1e-7 to a norm before dividing by it, which shows in the quiet weights.
        if close(constrained(quiet, guess), quiet_after, 2e-3) and close(constrained(loud, guess), loud_after):
            return guess
    return {"kind": "other"}


def _guesses(
    quiet: np.ndarray, loud: np.ndarray, quiet_after: np.ndarray, loud_after: np.ndarray
) -> Iterable[Description]:
    raised = np.concatenate([quiet_after[quiet_after > quiet], loud_after[loud_after > loud]])
    lowered = loud_after[loud_after < loud]
    yield {
        "kind": "range",
        "low": rounded(raised.max(), 6) + 0.0 if raised.size else None,
        "high": rounded(lowered.min(), 6) if lowered.size else None,
    }
    for count in range(1, loud.ndim + 1):
        for axes in itertools.combinations(range(loud.ndim), count):
            low = None if close(quiet_after, quiet, 1e-2) else rounded(_norms(quiet_after, axes).max(), 3)
            yield {"kind": "norm", "axes": list(axes), "low": low, "high": rounded(_norms(loud_after, axes).max(), 5)}


def _norms(values: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return np.sqrt(np.square(values).sum(axis=tuple(axes), keepdims=True))


def constrained(values: np.ndarray, limit: Description) -> np.ndarray:
    low = -np.inf if limit["low"] is None else limit["low"]
    high = np.inf if limit["high"] is None else limit["high"]
    if limit["kind"] == "range":
        return np.clip(values, low, high)
    norms = _norms(values, limit["axes"])
    return values * (np.clip(norms, low, high) / np.maximum(norms, 1e-30))


def schedule_steps(marks: Iterable[float] = ()) -> List[int]:
    """Where rates are read: the first steps, a ladder up to a million, and around the schedule's own numbers."""
    steps = set(range(EVERY_STEP_UP_TO))
    steps.update(int(step) for step in np.geomspace(EVERY_STEP_UP_TO, LAST_STEP, 100))
    for mark in list(marks) + [10**power for power in range(2, 6)]:
        if 2 <= mark <= 100 * LAST_STEP:
            steps.update(range(int(mark) - 2, int(mark) + 3))
    return sorted(steps)


def walk_length(marks: Sequence[float], is_small: bool) -> int:
    """How far a TensorFlow step that sets its own rate is run, if no total is given. Each call takes a millisecond."""
    return int(min(max([500, *(1.25 * mark for mark in marks)]), 20000)) if is_small else EVERY_STEP_UP_TO


def walked_schedule(rates: Sequence[float], marks: Sequence[float]) -> Description:
    """From the rate at every step."""
    changes = (np.flatnonzero(np.diff(rates)) + 1).tolist()
    turns = changes if len(changes) <= 100 else [int(np.argmax(rates)), changes[-1]]
    steps = [step for step in schedule_steps([*marks, *turns, len(rates) - 1]) if step < len(rates)]
    return {"steps": steps, "rates": [rates[step] for step in steps], "marks": list(marks), "whole": False}


def stub_rates(rates: Sequence[float]) -> List[float]:
    """The stub's rate changes only if the real one does: some rules differ in nothing else."""
    peak = max(rates) or 1e-3
    return [peak] * 12 + [peak / 4 if max(rates) > min(rates) else peak] * 15


@functools.lru_cache(maxsize=None)
def stub() -> Tuple[np.ndarray, np.ndarray]:
    """The weights (4 x 12) on which an optimizer's rule is measured, and their gradients at each step.

    Each column has its own size of gradient. The rows: steady gradients; a burst and then a lull, which shows how long
    squares are remembered; the same reversed; and weights that are not zero, which alone show a decay. In the last
    steps the first row has no gradient, as a table's row has none if it is not looked up.
    """
    gradients = np.random.RandomState(0).standard_normal((27, 4, 12)) + 0.5
    gradients[2:, 1] *= 0.003
    gradients[:16, 2] *= 0.05
    gradients[24:, 0] = 0
    weights = np.zeros((4, 12))
    weights[3] = np.linspace(0.5, 1.5, 12) * (-1) ** np.arange(12)
    return weights, gradients * GRADIENT_SIZES


def respond(update: Update, rates: Sequence[float], around: Description) -> np.ndarray:
    """The stub's move at each step.

    `around` is the linear part of what the step does itself (scale, coupled, decay for each unit of rate), so
    that it makes no difference whether a decay or a factor is written in the step or in the optimizer.
    """
    weights, gradients = stub()
    moves = []
    for gradient, rate in zip(gradients, rates):
        after = update(weights, around["scale"] * gradient + around["coupled"] * weights, rate)
        moves.append(after - weights.astype(after.dtype) - rate * around["decay"] * weights)
    return np.stack(moves)
