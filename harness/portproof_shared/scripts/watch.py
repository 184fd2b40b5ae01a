"""What a script's first steps do: which losses update which weights, on which batches, at which rates."""

import collections
import time
from typing import Any, Callable, Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Set, Tuple

import numpy as np

from portproof_shared.errors import UserError
from portproof_shared.scripts import flow
from portproof_shared.scripts.averages import Follower
from portproof_shared.scripts.flow import Op, Slot, Value
from portproof_shared.scripts.frames import Frame, located, user_frames
from portproof_shared.scripts.script import Enough, files, note_files

STEPS = 64  # that are watched, unless [train] watch says otherwise
_FEWEST_STEPS, _MOST_STEPS, _MOST_PASSES = 8, 2000, 300
_SECONDS = 60.0  # after which a slow script is stopped, and within which a quick one may finish its epochs
_SAMPLES, _BYTES = 2048, 2**25  # that are kept of one stream
_SIDE = 48  # of the pictures that are kept
_CONTACTS = 20000

Update = NamedTuple("Update", [("optimizer", Any), ("weights", int), ("frames", Tuple[Frame, ...]), ("detail", Any)])


class GradientPass:
    """One gradient of one loss."""

    def __init__(self, root: Value, weights: int, frames: Tuple[Frame, ...]) -> None:
        self.root, self.weights, self.frames = root, weights, frames
        self.used = self.cleared = False


class Stream:
    """The batches that reached the model. Each is an array for each slot, or None."""

    def __init__(self) -> None:
        self.batches: List[List[Optional[np.ndarray]]] = []
        self.modes: List[Optional[bool]] = []
        self.steps: List[int] = []  # the number of updates before each
        self.slot: Optional[Slot] = None  # the first input of the first
        self._samples = self._bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self.batches) >= _FEWEST_STEPS and (self._samples >= _SAMPLES or self._bytes >= _BYTES)

    def add(self, arrays: Sequence[Optional[np.ndarray]], step: int, mode: Optional[bool]) -> None:
        kept = [None if array is None else _thinned(array) for array in arrays]
        for at, (array, before) in enumerate(zip(kept, self.batches[-1] if self.batches else [None] * len(kept))):
            if array is not None:
                kept[at] = before if np.array_equal(array, before) else np.array(array)  # type: ignore[arg-type]
                self._bytes += 0 if kept[at] is before else array.nbytes
        self.batches.append(kept)
        self.modes.append(mode)
        self.steps.append(step)
        self._samples += min(len(array) for array in kept if array is not None)


class Phase:
    """One loss with the optimizers that minimise it. A GAN has two."""

    def __init__(self, passes: List[GradientPass], repeats: int, slots: List[Slot], first: List[np.ndarray]) -> None:
        self.passes, self.repeats = passes, repeats  # the terms of its first update; how often each was accumulated
        self.slots, self.first = slots, first
        self.variables = {each for root in self.roots for each in flow.sources(root) if each.held and each.op is None}
        self.updates: List[Update] = []  # the first of each optimizer
        self.training, self.validation = Stream(), Stream()
        self.modes: List[Optional[float]] = []  # by update, how much of the networks is in training mode
        self.rates: Dict[int, List[List[float]]] = collections.OrderedDict()  # by optimizer, update and group
        self.followers: Dict[Any, Follower] = collections.OrderedDict()
        self.irregular: Dict[str, Any] = collections.OrderedDict()  # what later steps do otherwise, with its lines
        self.constants: Dict[Any, Any] = {}
        self.is_current = True  # no other update came between its first forward pass and its own
        self.kept: List[int] = []  # what `varying` gave once the script had stopped

    @property
    def weights(self) -> int:
        return sum_of(update.weights for update in self.updates)

    @property
    def roots(self) -> List[Value]:
        return [each.root for each in self.passes]

    def varying(self) -> List[int]:
        """The positions of the slots that are no constants. In full-batch training, those with a row a sample."""
        if not self.slots:
            return []
        columns = list(zip(*self.training.batches))
        found = [at for at, column in enumerate(columns) if _varies(column)]
        if all(self.slots[at].is_target for at in found):
            patterned = [at for at, first in enumerate(self.first) if _is_patterned(first)]
            found += [at for at in patterned if not self.slots[at].is_target]
            found += [at for at in patterned if len(self.first[at]) == len(self.first[0])]
        return sorted(set(found))


class Watch:
    """The part of watching a script that is the same in both frameworks."""

    def __init__(self, steps: Optional[int], progress: Callable[[int], None]) -> None:
        self.phases: List[Phase] = []
        self.order: List[int] = []  # the phase of each update
        self.sizes: List[int] = []  # of each weight, by its bit
        self.epochs: List[int] = []  # the number of updates at each end of an epoch
        self.epoch_length: Optional[float] = None  # in batches, once an epoch has begun; infinite if unknown
        self.sets_rates_by_hand = False
        self.passes = 0
        self._steps, self._progress = steps, progress
        self._pending: List[GradientPass] = []
        self._taken: Set[Value] = set()  # the losses of the latest update
        self._contacts: List[Tuple[int, Op]] = []
        self.in_use = 0  # the weights that a model has read since their latest update
        self._updated: Dict[int, Tuple[int, int]] = {}  # by set of weights, the serial numbers of their last two
        self._began: Optional[Tuple[float, float]] = None

    def array(self, value: Value) -> np.ndarray:
        """The content of data."""
        raise NotImplementedError

    def numbers(self, value: Value) -> Any:
        """The content of a leaf that is no part of the batch."""
        raise NotImplementedError

    def settings(self, op: Op) -> List[float]:
        """The plain numbers that an operation was given."""
        return []

    def weight(self, shape: Sequence[int], dtype: str, variable: Any, trainable: bool) -> Value:
        value = Value(tuple(shape), dtype)
        value.held, value.content = True, variable
        if trainable:
            value.weights = 1 << len(self.sizes)
            self.sizes.append(int(np.prod(shape, dtype=np.int64)))
        return value

    def add(self, op: Op, outputs: Sequence[Tuple[flow.Shape, str]]) -> List[Value]:
        op.in_setup = not self.has_optimizer
        values = flow.results(op, outputs)
        self.in_use |= sum_of(value.weights for value in op.operands if value.held) if op.active else 0
        is_wanted = self.order and len(self._contacts) < _CONTACTS and not self.has_validation
        if op.active and is_wanted and any(value.is_data for value in op.operands):
            self._contacts.append((len(self.order), op))
        return values

    @property
    def has_optimizer(self) -> bool:
        return True

    @property
    def has_validation(self) -> bool:
        """As much as is kept."""
        return any(phase.validation.is_full for phase in self.phases)

    def is_stale(self, value: Value) -> bool:
        """Whether a result belongs to an earlier step: its weights have moved since, and are in use again.

        A generator's picture is not stale when the critic takes it after the generator's update.
        """
        return value.active and any(
            value.weights & weights and value.born < (latest if self.in_use & weights else before)
            for weights, (before, latest) in self._updated.items()
        )

    def gradient(self, root: Value, weights: int, frames: Optional[Tuple[Frame, ...]] = None) -> None:
        self._pending = [each for each in self._pending if not each.used]
        self._pending.append(GradientPass(root, weights, user_frames() if frames is None else frames))
        self._taken &= {root}  # a second optimizer may ask for its own gradient of the same loss
        self.passes += 1
        for op in flow.ancestry([root]):
            op.in_training = True
        if len(self._pending) >= _MOST_PASSES:
            raise Enough

    def cleared(self, weights: int) -> None:
        for each in self._pending:
            each.cleared = each.cleared or not each.weights & ~weights

    def update(self, update: Update, rates: List[float]) -> Optional[Phase]:
        """An optimizer is about to step. Returns its phase, if this begins an update of it."""
        passes = [each for each in self._pending if each.weights & update.weights]
        # One that was cleared still counts if its line comes again: it was meant to be accumulated.
        lines = {each.frames for each in passes if not each.cleared}
        passes = [each for each in passes if not each.cleared or (each.frames in lines and not each.used)] or passes[
            -1:
        ]
        if not passes:
            return None
        for each in passes:
            each.used = True
        phase = self.phase_of(update)
        continues = self._taken == {each.root for each in passes} and (phase is None or self._is_latest(phase, update))
        self._taken = {each.root for each in passes}
        phase = self.phases[self.order[-1]] if continues else self._began_update(phase, passes)
        if self.phase_of(update) is None:
            phase.updates.append(update)
        phase.rates.setdefault(id(update.optimizer), []).append(rates)
        self._updated[update.weights] = self._updated.get(update.weights, (-1, -1))[1], Op("", (), (), None).serial
        self.in_use &= ~update.weights
        return None if continues else phase

    def phase_of(self, update: Update) -> Optional[Phase]:
        for phase in self.phases:
            if any(each.optimizer is update.optimizer and each.weights & update.weights for each in phase.updates):
                return phase
        return None

    def _is_latest(self, phase: Phase, update: Update) -> bool:
        return phase is self.phases[self.order[-1]] and not update.weights & phase.updates[0].weights

    def _began_update(self, phase: Optional[Phase], passes: List[GradientPass]) -> Phase:
        by_line: Dict[Any, List[GradientPass]] = collections.OrderedDict()
        for each in passes:
            by_line.setdefault(each.frames, []).append(each)
        rounds = [list(terms) for terms in zip(*by_line.values())]
        for number, terms in enumerate(rounds):
            ops = flow.ancestry(each.root for each in terms)
            slots = flow.slots(ops)
            arrays = [self.array(slot.value) for slot in slots]
            mode = _mode(ops)
            if phase is None:
                phase = Phase(terms, len(rounds), slots, [np.array(array) for array in arrays])
                moved = [(weights, latest) for weights, (_, latest) in self._updated.items()]
                read = [(op.serial, value.weights) for op in ops for value in op.operands if value.held]
                phase.is_current = not any(own & weights and at < then for at, own in read for weights, then in moved)
                self.phases.append(phase)
                note_files()
            if [slot.meets for slot in slots] != [slot.meets for slot in phase.slots] or len(terms) != len(
                phase.passes
            ):
                phase.irregular.setdefault("minimises another loss", located(terms[0].frames))
            elif slots and not phase.training.is_full:
                phase.training.add(arrays, len(self.order), mode)
                self._note_constants(phase, terms, slots, arrays)
            if not number:
                shares = {op.training for op in ops if op.training is not None and op.active}
                phase.modes.append(sum(shares) / len(shares) if shares else None)
        assert phase is not None
        self._began = self._began or (time.monotonic(), time.process_time())
        self.order.append(self.phases.index(phase))
        self.sort_contacts(len(self.order) - 2 * len(self.phases))
        self._progress(len(self.order))
        return phase

    def _note_constants(
        self, phase: Phase, terms: List[GradientPass], slots: List[Slot], arrays: List[np.ndarray]
    ) -> None:
        """A number that differs between two steps on batches of one shape is one that a replay would hold fixed."""
        stops = {slot.value for slot in slots}
        ops = flow.ancestry((each.root for each in terms), stops)
        leaves = [
            [each for each in op.operands if each.op is None and each.dtype == "float" and not each.held] for op in ops
        ]
        numbers = [
            (self.settings(op), [np.ravel(self.numbers(each))[:8].tobytes() for each in own if each not in stops])
            for op, own in zip(ops, leaves)
        ]
        first = phase.constants.setdefault(tuple(array.shape for array in arrays), numbers)
        if len(first) != len(numbers):
            phase.irregular.setdefault("minimises another loss", located(terms[0].frames))
        for op, then, now in zip(ops, first, numbers) if len(first) == len(numbers) else ():
            if then != now:
                phase.irregular.setdefault("computes its loss with other numbers", located(op.recipe.frames))

    def sort_contacts(self, before: float = float("inf")) -> None:
        """Calls of the model that no loss came of are validation. A recent one may yet join a loss."""
        old = [(step, op) for step, op in self._contacts if step < before and not op.in_training]
        self._contacts = [(step, op) for step, op in self._contacts if step >= before]
        call: List[Op] = []
        met: Dict[int, Any] = {}
        began = 0
        for step, op in old:
            for slot in [slot for slot in flow.slots([op]) if not slot.is_target and slot.value.op is not op][:1]:
                whole = slot.value.op.operands[0] if _is_time_step(slot.value) else slot.value  # type: ignore[union-attr]
                if step != began or met.setdefault(slot.meets, whole) is not whole:
                    self.validated(call, began)
                    call, met, began = [], {slot.meets: whole}, step
            call.append(op)
        self.validated(call, began)

    def validated(self, ops: List[Op], step: int, training: Optional[bool] = None) -> None:
        """One call of the model outside training."""
        found = flow.slots(ops)
        for phase in self.phases:
            arrays: List[Optional[np.ndarray]] = [None] * len(phase.slots)
            for slot in found:
                array = self.array(slot.value)
                size = next((len(each) for each in arrays if each is not None), None)
                for at, (own, first) in enumerate(zip(phase.slots, phase.first)):
                    fits = own.meets == slot.meets and own.is_target == slot.is_target and arrays[at] is None
                    is_alike = len(array) == size and array.shape[1:] == first.shape[1:]
                    if fits and (not own.is_target or (is_alike and own.value.dtype == slot.value.dtype)):
                        arrays[at] = array
                        break
            seen = [(at, _thinned(array)) for at, array in enumerate(arrays) if array is not None][:1]
            for at, array in seen:
                # A script may run its training batch again, only to log it.
                near = [
                    batch for batch, then in zip(phase.training.batches, phase.training.steps) if abs(then - step) < 3
                ]
                is_repeat = any(np.array_equal(batch[at], array) for batch in near)  # type: ignore[arg-type]
                if not phase.validation.is_full and not is_repeat:
                    phase.validation.add(arrays, step, _mode(ops) if training is None else training)
                    phase.validation.slot = phase.validation.slot or found[0]
                return

    def follow(self, phase: Phase, key: Any, table: Any, weight: Any, frames: Sequence[Frame], leaf: Any) -> None:
        """Before an update: a table that may follow one of the phase's weights. `leaf` is its value, if it has one."""
        if key not in phase.followers:
            phase.followers[key] = Follower(located(frames))
            phase.followers[key].is_read = any(leaf in each.variables for each in self.phases)
        phase.followers[key].sample(len(phase.modes) - 1, table, weight)

    def has_enough(self) -> bool:
        steps = len(self.order)
        if self._steps is not None or self._began is None:
            return steps >= (self._steps or 1)
        # A busy machine should not shorten the run, though a loader that keeps it waiting must.
        waited, worked = time.monotonic() - self._began[0], time.process_time() - self._began[1]
        seconds = max(min(waited, worked), waited / 4)
        if seconds > _SECONDS:
            return steps >= _FEWEST_STEPS
        if steps < STEPS:
            return False
        # The third epoch shows what the end of each does.
        wanted = STEPS
        if self.epoch_length is not None and len(self.epochs) < 2:
            wanted = int(min(2 * self.epoch_length * steps / self.passes * len(self.phases), _MOST_STEPS)) + 2
            wanted = wanted if wanted / 2 * seconds / steps < _SECONDS else STEPS
        elif self.epochs[1:]:
            wanted = self.epochs[1] + 2
        awaits = any(each.is_awaited for phase in self.phases for each in phase.followers.values())
        if seconds < _SECONDS / 4 and (awaits or self.sets_rates_by_hand):
            wanted = _MOST_STEPS
        return steps >= wanted

    def finish(self) -> None:
        self.sort_contacts()
        for phase in self.phases:
            phase.kept = phase.varying()

    def described(self, store: Callable[[str, np.ndarray], None]) -> Dict[str, Any]:
        """As plain data, with the arrays given to `store`. portproof.frontends.script.history reads it."""
        phases = [self._described(phase, "script/{}".format(at), store) for at, phase in enumerate(self.phases)]
        epochs = {"epochs": self.epochs, "has_epochs": bool(self.epoch_length)}
        return dict(epochs, phases=phases, order=self.order, files=list(files))

    def sizes_of(self, weights: int) -> List[int]:
        return sorted(size for bit, size in enumerate(self.sizes) if weights >> bit & 1)

    def _described(self, phase: Phase, prefix: str, store: Callable[[str, np.ndarray], None]) -> Dict[str, Any]:
        kept = phase.kept
        if not kept:
            raise UserError("No batch of data was seen to reach the weights that the script trains.")

        def stream(name: str, of: Stream) -> Dict[str, Any]:
            for number, batch in enumerate(of.batches):
                for position, array in enumerate(batch[at] for at in kept):
                    if array is not None:
                        store("{}/{}/{}/{}".format(prefix, name, number, position), array)
            return dict(_lines(of.slot or phase.slots[kept[0]]), modes=of.modes, steps=of.steps, is_full=of.is_full)

        slots = []
        for position, at in enumerate(kept):
            slot = phase.slots[at]
            store("{}/first/{}".format(prefix, position), phase.first[at])
            is_trained = slot.meets & sum_of(each.weights for each in self.phases)
            meets = [size if is_trained else -size for size in self.sizes_of(slot.meets)]
            slots.append(dict(_lines(slot), is_target=slot.is_target, meets=meets, carried=slot.value.carried))
        return {
            "sizes": self.sizes_of(phase.weights),
            "slots": slots,
            "repeats": phase.repeats,
            "modes": phase.modes,
            "training": stream("training", phase.training),
            "validation": stream("validation", phase.validation),
            "backward": located(phase.passes[0].frames),
            "step": located(phase.updates[0].frames),
            "averages": list(filter(None, (follower.described() for follower in phase.followers.values()))),
            "irregular": phase.irregular,
        }


def sum_of(masks: Iterable[int]) -> int:
    total = 0
    for mask in masks:
        total |= mask
    return total


def witnesses(shapes: Mapping[Any, Tuple[int, ...]]) -> List[Any]:
    """The weights on which averages are looked for: the last vector, which starts near 0, and the last matrix."""
    by_rank = {len(shape) > 1: key for key, shape in shapes.items() if np.prod(shape) > 1}
    return list(by_rank.values())


def _mode(ops: Sequence[Op]) -> Optional[bool]:
    modes = [op.training for op in ops if op.training is not None and op.active]
    return any(modes) if modes else None


def _lines(slot: Slot) -> Dict[str, Any]:
    """Where the model takes it, the latest lines that worked on it, and where its loader was made."""
    behind = flow.ancestry([slot.value])[::-1][:12]
    leaves = [slot.value, *(value for op in behind for value in op.reads)]
    return {
        "taken_at": located(slot.op.recipe.frames),
        "made_at": [place for op in behind for place in located(op.recipe.frames[:2])],
        "called_at": located(getattr(getattr(slot.op.recipe, "call", None), "frames", ())),
        "loader": located(next((value.frames for value in leaves if value.frames), ())),
    }


def _thinned(array: np.ndarray) -> np.ndarray:
    steps = [1] + [-(-size // _SIDE) if array.ndim > 3 else 1 for size in array.shape[1:]]
    return array[tuple(slice(None, None, step or 1) for step in steps)]


def _varies(arrays: Sequence[Any]) -> bool:
    first: Dict[Any, np.ndarray] = {}
    if any(not np.array_equal(first.setdefault(array.shape, array), array) for array in arrays):
        return True
    # Batches of as many shapes as steps say nothing by repetition, but a row of ones is still a constant.
    return len(first) == len(arrays) > 1 and any(map(_is_patterned, arrays))


def _is_patterned(array: np.ndarray) -> bool:
    return bool(array.size and (array != array.flat[0]).any())


def _is_time_step(value: Value) -> bool:
    return value.op is not None and value.op.kind == flow.SELECT and len(value.op.operands[0].shape) > len(value.shape)
