"""The experiments on a training step. Both sides go through this same code, and their results are then compared.

A step is taken apart at its optimizer. What reaches it, and what happens to the weights after it, is seen on the
real weights. The optimizer's own rule is seen on a stub. Last, the whole step is run as it is.
"""

import collections
import math
from typing import Any, Container, Dict, Iterable, List, NamedTuple, Sequence, Set, Tuple

import numpy as np

from portproof_shared import training_probes as probes
from portproof_shared.errors import UserError
from portproof_shared.reachable import Slot
from portproof_shared.trainer import Arrival, Cycle, StepTrial, Trainer
from portproof_shared.training_probes import Arrays, Description, proportion, rounded

_LATE = (77777, 7777, 777, 77)  # cycles; by then a ramp has ended, and a periodic one is unlikely to be at its start
FIRST_UPDATES = 5
_RAMP = (30, 300, 3000, 30000)
_WHOLE_STEP_SIZES = (0.0, 1e-2, -3e-3, 1.0, 2e-2, 10.0, -1e-2, 3e-2)
_WINDOW = 4  # cycles over which an average's share is taken, so that a count that is off by one makes no difference


class Treatment(NamedTuple):
    """What a step does around its optimizer."""

    # By weight. coupled: the multiple of the weight that is added to its gradient. shrink: the share of it that is
    # taken off. pace: updates for each call. clip, constraint: see training_probes.
    weights: Dict[str, Description]
    arrivals: Dict[str, Arrival]
    renewed: bool  # each update is made by a new optimizer
    samples: Dict[str, Arrays]  # "clipped", "quiet" and "loud"


def treatment(trainer: Trainer) -> Treatment:
    """The first experiment, which also finds the trainer's weights, cycle, scales and counters."""
    idle = _discover(trainer)
    if not trainer.optimizers:
        return Treatment({}, {}, False, {})
    names = trainer.learning
    start, kept = {name: trainer.take(name, trainer.start[name]) for name in names}, trainer.look(names)
    offsets = {name: np.nan_to_num(values) for name, values in idle.gradients.items()}
    scalars = [trainer.scalars()]

    def dry(size: float, written: float) -> Tuple[Cycle, Arrays]:
        trainer.load({name: trainer.start[name] for name in names})
        cycle = trainer.cycle(StepTrial(size, keep=0.0, written=written))
        scalars.append(trainer.scalars())
        return cycle, trainer.read(names)

    # Beside a decay that the step adds to it, a very small gradient is lost to rounding.
    trainer.adds_to_gradients = any(offset.any() for offset in offsets.values())
    size = 2.0**-10 if trainer.adds_to_gradients else probes.QUIET_GRADIENT
    quiet, quiet_after = dry(size, probes.QUIET_WEIGHT)
    given = {name: trainer.take(name, trainer.patterns[name]) for name in names}
    for name, values in quiet.gradients.items():
        scale = proportion(values - offsets[name], size * given[name], 1e-2) if name in given else None
        # A step that normalises its gradients makes the quiet ones loud.
        trainer.scales[name] = scale if scale and abs(scale) < 1e3 and abs(scale - 1) > 1e-4 else 1.0
    loud, loud_after = dry(probes.LOUD_GRADIENT, probes.LOUD_WEIGHT)
    trainer.counters = _counters(scalars)

    arrived = {name: values for name, values in loud.gradients.items() if name in given}
    clips, clipped = probes.clipping(
        {name: probes.LOUD_GRADIENT * given[name] for name in arrived},
        {name: [values - offsets[name], values] for name, values in arrived.items()},
        {name: probes.LOUD_GRADIENT * _norm(trainer.patterns[name]) for name in arrived},
    )
    updates = collections.Counter(each.name for each in quiet.arrivals + loud.arrivals)
    weights: Dict[str, Description] = collections.OrderedDict()
    for name in arrived:
        limit = probes.constraint(trainer.patterns[name], quiet_after[name], loud_after[name])
        share = proportion(kept[name], start[name])
        weights[name] = {
            "coupled": rounded(proportion(offsets[name], start[name]) or 0.0, 5),
            "shrink": 1 - share if share and 0.9 < share < 1 - 1e-7 and limit is None else 0.0,
            "pace": updates[name] / (quiet.calls + loud.calls),
            "clip": clips[name],
            "constraint": limit,
        }
    samples = {
        "clipped": clipped,
        "quiet": {name: trainer.take(name, quiet_after[name]) for name in arrived},
        "loud": {name: trainer.take(name, loud_after[name]) for name in arrived},
    }
    renewed = not {id(each.optimizer) for each in idle.arrivals} & {id(each.optimizer) for each in loud.arrivals}
    return Treatment(weights, idle.first, renewed, samples)


def around(treated: Treatment, name: str) -> Description:
    """For training_probes.respond."""
    seen, rate = treated.weights[name], treated.arrivals[name].rate
    return {"scale": 1.0, "coupled": seen["coupled"], "decay": rounded(seen["shrink"] / rate, 3) if rate else 0.0}


def _norm(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum(dtype=np.float64))


def _discover(trainer: Trainer) -> Cycle:
    """Call the step with zero gradients until each optimizer has had its turn."""
    trainer.restart()
    arrivals: List[Arrival] = []
    for calls in range(1, 129):
        done = trainer.call(calls - 1, StepTrial(0.0, keep=1.0))
        is_new = {each.name for each in done.arrivals} - {each.name for each in arrivals}
        trainer.length = calls if is_new else trainer.length
        arrivals += done.arrivals
        stepped = {id(each.optimizer) for each in arrivals}
        if arrivals and (calls >= 16 or all(id(each) in stepped for each in trainer.optimizers)):
            break
        if calls >= 16 and not trainer.is_small:
            break
        if not trainer.optimizers and calls >= 4:
            break
    cycle = Cycle(calls, arrivals, done.computed)
    trainer.optimizers += [each.optimizer for each in cycle.first.values()]
    trainer.learning = list(cycle.first if trainer.optimizers else cycle.computed)
    if not trainer.optimizers:
        scalars = []
        for batch in range(3):
            trainer.call(batch, StepTrial(0.0))
            scalars.append(trainer.scalars())
        trainer.counters = _counters(scalars)
    return cycle


def _counters(scalars: Sequence[Dict[str, float]]) -> Dict[str, float]:
    """The numbers that moved by the same amount in each of two cycles."""
    first, second, third = scalars
    paces = {path: (second[path] - first[path], third[path] - second[path]) for path in first
             if path in second and path in third}  # fmt: skip
    return {path: b for path, (a, b) in paces.items() if b and math.isfinite(b) and math.isclose(a, b, rel_tol=1e-5)}


def minimised(trainer: Trainer, count: int, keep: float) -> Tuple[Arrays, range]:
    """The model's gradient as it reaches the update in the cycle of this number, and the batches behind it.

    It is turned down on its way, so that no clipping touches it. An update leaves `keep` times the weights, on both
    sides alike, which shows whether a second network's gradient is taken before it or after.
    """
    has_offset = trainer.adds_to_gradients
    factor = 1.0 if not trainer.optimizers else 2.0**-8 if has_offset else probes.QUIET_GRADIENT
    first_batch = 0
    readings = []
    for size in (factor, 0.0) if has_offset else (factor,):
        trainer.restart()
        if count:
            first_batch = trainer.cycle(StepTrial(factor=size, keep=1.0)).calls
            trainer.wind(count - 1)
            trainer.load({name: trainer.start[name] for name in trainer.learning})
        cycle = trainer.cycle(StepTrial(factor=size, keep=keep), first_batch)
        readings.append(cycle.gradients)
    offsets = readings[1] if has_offset else {}
    gradients = {name: (values - offsets.get(name, 0)) / factor for name, values in readings[0].items()}
    return gradients, range(first_batch, first_batch + cycle.calls)[-trainer.length :]


def of_losses(trainer: Trainer, batches: Sequence[int]) -> Arrays:
    """The mean gradient of the losses' total over these batches."""
    trainer.restart()
    each = [trainer.losses_gradient(batch) for batch in batches]
    return {name: sum(found[name] for found in each) / len(each) for name in each[0]}  # type: ignore[misc]


def gradients(trainer: Trainer, keep: float) -> Tuple[Dict[int, Arrays], bool]:
    """Of a reference: `minimised` at the counts that can tell something; and whether it is that of its losses."""
    found: Dict[int, Arrays] = {}
    plain = trainer.has_losses
    if not plain and not trainer.own_step:
        return found, False
    late = last_count(trainer)
    for count in [0, *[1] * trainer.is_small, late]:
        found[count], batches = minimised(trainer, count, keep)
        if plain and (trainer.own_step or count):
            expected = of_losses(trainer, batches)
            plain = all(name in expected for name in found[count]) and _same(found[count], expected)
    if not plain and 1 not in found:
        found[1] = minimised(trainer, 1, keep)[0]
    if not plain and not _same(found[late], found[1]):
        found.update((count, minimised(trainer, count, keep)[0]) for count in _RAMP if count < late)
    return found, plain


def last_count(trainer: Trainer) -> int:
    """A late count at which the step still runs. A table of rates, or OneCycleLR, ends with the run."""
    if trainer.last_count is None:
        trainer.last_count = next((count for count in _LATE if not trainer.counters or _runs_at(trainer, count)), 1)
    return trainer.last_count


def _runs_at(trainer: Trainer, count: int) -> bool:
    trainer.restart()
    trainer.cycle(StepTrial(0.0, keep=1.0))
    trainer.wind(count + _WINDOW)
    try:
        trainer.cycle(StepTrial(0.0, keep=1.0))
    except UserError:
        return False
    return True


def _same(found: Arrays, expected: Arrays) -> bool:
    names = [name for name in found if name in expected]
    ours, theirs = (np.concatenate([np.zeros(0), *(side[name] for name in names)]) for side in (found, expected))
    return bool(names) and probes.close(ours, theirs)


def whole_steps(trainer: Trainer, length: int) -> List[Arrays]:
    """How the step, as it is, moves every weight on made-up gradients. Each size lasts for `length` calls."""
    trainer.restart()
    seen = [trainer.look(trainer.start)]
    for number, size in enumerate(_WHOLE_STEP_SIZES):
        for call in range(length):
            trainer.call(number * length + call, StepTrial(size))
        seen.append(trainer.look(trainer.start))
    return [{name: after[name] - seen[number][name] for name in after} for number, after in enumerate(seen[1:])]


def curves(trainer: Trainer, steps: int) -> Dict[str, List[float]]:
    """Each loss term before each real step, and after the last."""
    trainer.restart()
    found: Dict[str, List[float]] = collections.OrderedDict()
    for step in range(steps + 1):
        for term, value in trainer.losses(step).items() if trainer.has_losses else ():
            found.setdefault(term, []).append(value)
        if step < steps:
            trainer.call(step, StepTrial())
    return found


Shares = Dict[str, Dict[str, float]]  # by weight, then by the average's path


def averages(trainer: Trainer) -> Tuple[Dict[int, Shares], int]:
    """Of a reference: `averaged` at the counts that can tell something, and its window."""
    window = _WINDOW if trainer.is_small else 1
    found: Dict[int, Shares] = {}

    def look_around(counts: Iterable[int]) -> None:
        starts = {max(count - window // 2, 1) for count in counts if count == 1 or count <= last_count(trainer)}
        starts -= set(found)
        found.update((start, averaged(trainer, start, window)) for start in sorted(starts))

    look_around([1])
    if trainer.is_small and trainer.own_step:
        # A target network is copied now and then. A port that does so more often does it at a divisor too.
        marks = [mark for mark in trainer.marks() if mark > window][:8]
        look_around(marks)
        copies = [mark for mark in marks if found.get(mark - window // 2) and not found[1]][:2]
        look_around(mark // part for mark in copies for part in (2, 3, 5))
    if any(found.values()):
        look_around([*(103, 3001) * trainer.is_small, last_count(trainer)])
    return found if any(found.values()) else {1: {}}, window


def averaged(trainer: Trainer, count: int, window: int) -> Shares:
    """From the cycle of this number on, how much of the way to each weight other tensors move in `window` cycles."""
    found, faint = _shares(trainer, count, window, StepTrial(0.0), ())
    # A velocity that a decay feeds grows from nothing, as some averages do. But it forgets more than it gains.
    known, doubtful = trainer.is_average, faint.difference(trainer.is_average)
    for trial in (StepTrial(0.0, keep=1.0), StepTrial(0.0)):  # Keras 2 averages only in a real update
        again = _shares(trainer, count, window, trial, doubtful)[0] if doubtful else {}
        known.update((path, any(path in shares for shares in again.values())) for path in doubtful)
        doubtful = {path for path in doubtful if not known[path]}
    kept = {name: {path: found[name][path] for path in found[name] if known.get(path, True)} for name in found}
    return {name: shares for name, shares in kept.items() if shares}


def _shares(
    trainer: Trainer, count: int, window: int, trial: StepTrial, filled: Container[str]
) -> Tuple[Shares, Set[str]]:
    """With the paths of those that started from next to nothing. The `filled` start from a number instead."""
    by_shape = collections.defaultdict(list)
    for name in trainer.learning:
        by_shape[trainer.start[name].shape].append(name)

    def others() -> Dict[str, Any]:
        """Each tensor that could be a weight's average."""
        return {
            trainer.name_of(item) or path: item
            for path, item in trainer.state().items()
            if not isinstance(item, Slot)
            and trainer.shape(item) in by_shape
            and trainer.name_of(item) not in trainer.learning
        }

    trainer.restart()
    trainer.cycle(StepTrial(0.0))
    trainer.wind(count - 1)
    before = {}
    for path, item in others().items():
        if path in filled:
            trainer.assign(item, _size(trainer.start[by_shape[trainer.shape(item)][0]]))
        before[path] = probes.sampled(trainer.value(item))
    moved = {name: trainer.start[name] + np.float32(0.5 * _size(trainer.start[name])) * trainer.patterns[name]
             for name in trainer.learning}  # fmt: skip
    for _ in range(window):
        trainer.load(moved)
        trainer.cycle(trial)
    weights = {name: probes.sampled(trainer.read([name])[name]) for name in trainer.learning}
    found: Shares = {}
    faint = set()
    for path, item in others().items():
        after = probes.sampled(trainer.value(item))
        # One element is in proportion to anything.
        for name in by_shape[trainer.shape(item)] if path in before and after.size > 1 else ():
            share = proportion(after - before[path], weights[name] - before[path], 0.05)
            if share is not None and 1e-6 < share < 1.05:
                found.setdefault(name, {})[path] = share
                faint.update([path] * (_norm(before[path]) < 0.3 * _norm(weights[name])))
    return found, faint


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(probes.sampled(values) ** 2))) or 1.0


def first_gradients(trainer: Trainer, built: Arrays) -> List[Arrays]:
    """As they reach the optimizer at the weights as built. They say how much a difference between two rules matters."""
    trainer.restart()
    trainer.load({name: built[name] for name in built if name in trainer.start})
    cycles = range(FIRST_UPDATES if trainer.is_small else 1)
    return [trainer.cycle(StepTrial(keep=1.0), number * trainer.length).gradients for number in cycles]


def record(trainer: Trainer, treated: Treatment, built: Arrays, steps: int) -> Tuple[Description, Dict[str, Arrays]]:
    """All the other experiments on a reference: what a trace stores as JSON, and as samples by weight."""
    keep = 0.9 if trainer.is_ordered else 1.0
    found, is_of_losses = gradients(trainer, keep)
    samples = dict(treated.samples, **{"gradient/{}".format(count): values for count, values in found.items()})
    runs_whole = not trainer.optimizers or (trainer.is_small and trainer.is_unused)
    moves = whole_steps(trainer, trainer.length) if runs_whole else []
    samples.update(("moves/{}".format(number), values) for number, values in enumerate(moves))
    first = first_gradients(trainer, built) if trainer.optimizers and (trainer.has_losses or trainer.own_step) else []
    samples.update(("first/{}".format(number), values) for number, values in enumerate(first))
    shares, window = averages(trainer)
    description = {
        "learning": trainer.learning,
        "length": trainer.length,
        "counts_steps": bool(trainer.counters),
        "keep": keep,
        "counts": sorted(found),
        "is_of_losses": is_of_losses,
        "moves": len(moves),
        "first": len(first),
        "averages": sorted(shares.items()),
        "window": window,
        "curves": curves(trainer, steps) if trainer.has_losses else {},
    }
    return description, samples
