"""Made-up gradients, and what a training step does with them. NumPy only: both sides run this same code.

A step is taken apart at its optimizer. What happens before it (scaling, clipping) and after it (constraints) is
seen on the real weights, in three dry steps. The optimizer's own rule is seen on a small stand-in.
"""

import functools
import itertools
import zlib
from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, Tuple

import numpy as np

Arrays = Dict[str, np.ndarray]
Description = Dict[str, Any]
# (size of the gradients, size of the weights that the optimizer leaves, or None to leave them as it found them)
# -> (the gradients that reached an optimizer, those weights at the end of the step). Sizes multiply the pattern.
DryStep = Callable[[float, Optional[float]], Tuple[Arrays, Arrays]]

QUIET_GRADIENT, LOUD_GRADIENT = 2.0**-20, 2.0**20
QUIET_WEIGHT, LOUD_WEIGHT = 2.0**-12, 4.0
MOST_CALLS = 16  # of `step`, while waiting for an optimizer that accumulates gradients or takes turns
EVERY_STEP_UP_TO = 64
LAST_STEP = 10**6
RULE_STEPS = 24
GRADIENT_SIZES = 10.0 ** np.arange(-9, 3)
SMALL_MODEL = 10**6  # cells; steps are then cheap enough to take many


def pattern(name: str, shape: Sequence[int]) -> np.ndarray:
    """Values near 1 in size, different for each weight. Tiled, since 25 million draws would take a second."""
    size, index = int(np.prod(shape, dtype=np.int64)), zlib.crc32(name.encode("utf-8"))
    draws = np.random.RandomState(index).standard_normal(min(size, 4099))
    draws += 0.1 * np.sign(draws)
    return np.resize((draws * (1 + index * 0.618 % 1)).astype(np.float32), tuple(shape))


def sampled(values: np.ndarray, count: int = 1024) -> np.ndarray:
    return values.reshape(-1)[cells(values.size, count)].astype(np.float64)


def cells(size: int, count: int) -> np.ndarray:
    if size <= count:
        return np.arange(size)
    return np.arange(count, dtype=np.int64) * 1000003 % size


def close(a: np.ndarray, b: np.ndarray, tolerance: float = 1e-4) -> bool:
    return bool(np.linalg.norm(np.ravel(a - b)) <= tolerance * np.linalg.norm(np.ravel(b)))


def _factor(values: np.ndarray, of: np.ndarray) -> float:
    return float(values.dot(of) / max(of.dot(of), 1e-300))


def _proportion(values: np.ndarray, of: np.ndarray) -> Optional[float]:
    factor = _factor(values, of)
    return factor if close(values, factor * of) else None


def examine_step(dry_step: DryStep, patterns: Arrays, start: Arrays) -> Dict[str, Description]:
    """Describe what the step does to each weight that it gives to an optimizer.

    scale: the factor on its gradient. coupled: the multiple of the weight that is added to the gradient.
    shrink: the share of the weight that is taken off. clip, constraint: see `_clipping` and `constraint`.
    """
    quiet_arrived, quiet_after = dry_step(QUIET_GRADIENT, QUIET_WEIGHT)
    quiet = {name: sampled(values) for name, values in quiet_arrived.items()}
    loud, loud_after = dry_step(LOUD_GRADIENT, LOUD_WEIGHT)
    idle, idle_after = dry_step(0.0, None)

    found = {}
    for name in quiet:
        if name not in loud or name not in idle:
            continue
        weight, offset = sampled(start[name]), np.nan_to_num(sampled(idle[name]))
        limit = constraint(patterns[name], quiet_after[name], loud_after[name])
        scale = _proportion(quiet[name] - offset, QUIET_GRADIENT * sampled(patterns[name]))
        kept = _proportion(sampled(idle_after[name]), weight)
        found[name] = {
            # Beside a decay, so small a gradient is partly lost to rounding.
            "scale": 1.0 if offset.any() or not scale or not 1e-4 < abs(scale) < 1e4 else float("%.5g" % scale),
            "coupled": float("%.5g" % (_proportion(offset, weight) or 0.0)),
            "shrink": 1 - kept if kept and 0.9 < kept < 1 - 1e-7 and limit is None else 0.0,
            "constraint": limit,
        }
    for name, clip in _clipping(found, patterns, loud, idle).items():
        found[name]["clip"] = clip
    return found


def _clipping(found: Dict[str, Description], patterns: Arrays, loud: Arrays, idle: Arrays) -> Dict[str, Any]:
    """None, or a kind ("value", "norm" or "other") and a limit. Weights under one norm share a `set`."""
    clips: Dict[str, Any] = {}
    scaled = []
    for name, seen in found.items():
        given = LOUD_GRADIENT * seen["scale"] * sampled(patterns[name])
        clips[name] = {"kind": "other"}
        # A decay may be added to the gradient after the clipping, or before.
        for arrived in [loud[name] - idle[name], loud[name]] if seen["coupled"] else [loud[name]]:
            some = sampled(arrived)
            factor, largest = _proportion(some, given), np.abs(some).max()
            if factor is not None and abs(factor - 1) < 1e-3:
                clips[name] = None
            elif factor is not None and factor > 0:
                scaled.append((factor, name, np.sqrt(np.square(arrived).sum(dtype=np.float64)) / abs(seen["scale"])))
            elif largest > 0 and close(some, np.clip(given, -largest, largest)):
                clips[name] = {"kind": "value", "limit": float(largest / abs(seen["scale"]))}
            else:
                continue
            break
        if clips[name] is not None:
            clips[name]["cells"] = sampled(loud[name], 32).tolist()

    for number, members in enumerate(_clipped_together(scaled)):
        limit = float(np.linalg.norm([norm for _, _, norm in members]))
        for _, name, _ in members:
            clips[name].update(kind="norm", limit=limit, set=number)
    for clip in clips.values():
        if clip is not None and clip["kind"] != "other":
            clip["limit"] = float("%.4g" % clip["limit"])
    return clips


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
        _proportion(sampled(after), size * sampled(values))
        for size, after in ((QUIET_WEIGHT, quiet_after), (LOUD_WEIGHT, loud_after))
    ]
    if all(share is not None and 0.9 < share < 1 + 1e-6 for share in kept):
        return None
    quiet, loud = QUIET_WEIGHT * values, LOUD_WEIGHT * values
    found: Description = {"kind": "other"}
    for guess in _guesses(quiet, loud, quiet_after, loud_after):
        # Keras adds 1e-7 to a norm before dividing by it, which shows in the quiet weights.
        if close(constrained(quiet, guess), quiet_after, 2e-3) and close(constrained(loud, guess), loud_after):
            found = guess
            break
    found["cells"] = [sampled(quiet_after, 32).tolist(), sampled(loud_after, 32).tolist()]
    return found


def _guesses(
    quiet: np.ndarray, loud: np.ndarray, quiet_after: np.ndarray, loud_after: np.ndarray
) -> Iterable[Description]:
    raised = np.concatenate([quiet_after[quiet_after > quiet], loud_after[loud_after > loud]])
    lowered = loud_after[loud_after < loud]
    yield {
        "kind": "range",
        "low": float("%.6g" % raised.max()) + 0.0 if raised.size else None,
        "high": float("%.6g" % lowered.min()) if lowered.size else None,
    }
    for count in range(1, loud.ndim + 1):
        for axes in itertools.combinations(range(loud.ndim), count):
            low = None if close(quiet_after, quiet, 1e-2) else float("%.3g" % _norms(quiet_after, axes).max())
            high = float("%.5g" % _norms(loud_after, axes).max())
            yield {"kind": "norm", "axes": list(axes), "low": low, "high": high}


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


def steps_to_watch(weights: Arrays) -> int:
    """How far a rate that the step sets by hand is followed: no clock can be wound forward for it."""
    return EVERY_STEP_UP_TO if sum(values.size for values in weights.values()) < SMALL_MODEL else 8


def rule_rates(rates: Sequence[float]) -> List[float]:
    """The stand-in's rate changes only if the real one does: some rules differ in nothing else."""
    peak = max(rates) or 1e-3
    later = peak / 4 if max(rates) > min(rates) else peak
    return [peak] * (RULE_STEPS // 2) + [later] * (RULE_STEPS // 2)


@functools.lru_cache(maxsize=None)
def stand_in() -> Tuple[np.ndarray, np.ndarray]:
    """The stand-in's weights (4 x 12) and its gradients at each step. Each column has its own size of gradient.

    The rows: steady gradients; a burst and then a lull, which shows how long squares are remembered; the same
    reversed; and weights that are not zero, which alone show a decay.
    """
    gradients = np.random.RandomState(0).standard_normal((RULE_STEPS, 4, 12)) + 0.5
    gradients[2:, 1] *= 0.003
    gradients[:-8, 2] *= 0.05
    gradients *= GRADIENT_SIZES
    weights = np.zeros((4, 12))
    weights[3] = np.linspace(0.5, 1.5, 12) * (-1) ** np.arange(12)
    return weights, gradients


def respond(
    update: Callable[[np.ndarray, np.ndarray, float], np.ndarray], rates: Sequence[float], around: Description
) -> np.ndarray:
    """The stand-in's move at each step. `update(weights, gradients, rate)` returns the new weights.

    `around` is the linear part of what the step does itself (scale, coupled, decay for each unit of rate), so
    that it makes no difference whether a decay or a factor is written in the step or in the optimizer.
    """
    weights, gradients = stand_in()
    moves = []
    for gradient, rate in zip(gradients, rates):
        after = update(weights, around["scale"] * gradient + around["coupled"] * weights, rate)
        moves.append(after - weights.astype(after.dtype) - rate * around["decay"] * weights)
    return np.stack(moves)


def around_optimizer(seen: Description, rate: float) -> Description:
    """`rate` is the one in force at the last dry step."""
    decay = float("%.3g" % (seen["shrink"] / rate)) if rate else 0.0
    return {"scale": seen["scale"], "coupled": seen["coupled"], "decay": decay}


def run_batches(steps: int, run: int) -> List[int]:
    """The batches of one run of the first steps. The losses are read before each step, and after the last."""
    return list(range(run * (steps + 1), (run + 1) * (steps + 1)))
