"""A side's training step as a function that can be measured. Both frameworks implement this, and nothing more."""

import abc
import collections
from typing import Any, Dict, Iterable, List, Mapping, NamedTuple, Optional

import numpy as np

from portproof_shared.reachable import Slot
from portproof_shared.training_probes import Arrays, positions

SMALL_MODEL = 10**6  # elements; steps are then cheap enough to take many


class StepTrial(NamedTuple):
    """What is changed in one call of the step. With the defaults, nothing is."""

    size: Optional[float] = None  # of the made-up gradients that take the place of the model's
    factor: float = 1.0  # on the model's own gradients
    # Unless None, an update is not the optimizer's: it leaves `keep` times the weights plus `written` times a pattern.
    keep: Optional[float] = None
    written: float = 0.0


NEXT_STEP = StepTrial(1e-3)  # so faint a gradient leaves the update to the optimizer's state


class Arrival(NamedTuple):
    """One weight's gradient as it reached an optimizer."""

    name: str
    gradient: np.ndarray  # the elements that are looked at
    rate: float
    optimizer: Any
    is_sparse: bool = False


class Cycle(NamedTuple):
    """The calls of the step that it took to update every weight."""

    calls: int
    arrivals: List[Arrival]
    computed: Arrays  # the gradients that the backward passes gave, summed

    @property
    def first(self) -> Dict[str, Arrival]:
        found: Dict[str, Arrival] = collections.OrderedDict()
        for arrival in self.arrivals:
            found.setdefault(arrival.name, arrival)
        return found

    @property
    def gradients(self) -> Arrays:
        """What reached the update; or, where a step assigns to the weights itself, what it had to go on."""
        return {name: arrival.gradient for name, arrival in self.first.items()} or self.computed


class Trainer(abc.ABC):
    def __init__(self, start: Arrays, patterns: Arrays, own_step: bool, has_losses: bool) -> None:
        """`start` and `patterns` have one array for each trainable weight."""
        self.start, self.patterns, self.own_step, self.has_losses = start, patterns, own_step, has_losses
        self.positions = {name: positions(values.size) for name, values in start.items()}
        self.is_small = sum(values.size for values in start.values()) < SMALL_MODEL
        self.optimizers: List[Any] = []  # those known before any step
        # By weight, what the step does to a gradient on its way to the update, as a loss scaler divides it.
        self.scales: Dict[str, float] = {}
        self.adds_to_gradients = False
        self.is_ordered = True  # no gradient races with an update, as it may in a graph
        self.is_unused = True  # its optimizers came with no state
        self.learning: List[str] = []
        self.length = 1  # of a cycle
        self.last_count: Optional[int] = None  # see experiments.last_count
        self.counters: Dict[str, float] = {}  # by path, how far each moves in a cycle
        self.is_average: Dict[str, bool] = {}  # by path, of the tensors that experiments.averaged had to test

    @abc.abstractmethod
    def restart(self) -> None:
        """The weights are `start`, and all else is as it was built."""

    @abc.abstractmethod
    def load(self, values: Mapping[str, np.ndarray]) -> None: ...

    @abc.abstractmethod
    def read(self, names: Iterable[str]) -> Arrays: ...

    @abc.abstractmethod
    def call(self, batch: int, trial: StepTrial) -> Cycle:
        """One call of the step, on the batch of this number."""

    @abc.abstractmethod
    def losses(self, batch: int) -> Dict[str, float]:
        """The terms. Nothing is changed."""

    @abc.abstractmethod
    def losses_gradient(self, batch: int) -> Arrays:
        """Of their total, at the elements that are looked at."""

    @abc.abstractmethod
    def state(self) -> Dict[str, Any]:
        """All the tensors and Slots that the step can reach, by path."""

    @abc.abstractmethod
    def shape(self, tensor: Any) -> Any: ...

    @abc.abstractmethod
    def value(self, tensor: Any) -> np.ndarray: ...

    @abc.abstractmethod
    def assign(self, tensor: Any, number: float) -> None: ...

    @abc.abstractmethod
    def name_of(self, tensor: Any) -> str:
        """Empty unless it is one of the model's weights."""

    @abc.abstractmethod
    def marks(self) -> List[int]:
        """The counts at which the step may do something unusual."""

    def take(self, name: str, values: np.ndarray) -> np.ndarray:
        return np.asarray(values).reshape(-1)[self.positions[name]].astype(np.float64)

    def look(self, names: Iterable[str]) -> Arrays:
        return {name: self.take(name, self.read([name])[name]) for name in names}

    def made_up(self, name: str, size: float) -> np.ndarray:
        """Scaled so that it reaches the update at this size."""
        return np.asarray(self.patterns[name] * np.float32(size / self.scales.get(name, 1.0)))

    def cycle(self, trial: StepTrial, first_batch: int = 0) -> Cycle:
        """A loss scaler skips updates until its gradients are finite, so the number of calls is not fixed."""
        arrivals: List[Arrival] = []
        computed: Arrays = {}
        for calls in range(1, self.length + 17):
            done = self.call(first_batch + calls - 1, trial)
            arrivals += done.arrivals
            computed.update((name, computed.get(name, 0) + values) for name, values in done.computed.items())
            is_single = self.length == 1 and arrivals  # a weight may get a gradient from some batches only
            if not self.optimizers or is_single or {each.name for each in arrivals}.issuperset(self.learning):
                break
        return Cycle(calls, arrivals, computed)

    def scalars(self) -> Dict[str, float]:
        return {
            path: item.number if isinstance(item, Slot) else float(np.ravel(self.value(item))[0])
            for path, item in self.state().items()
            if isinstance(item, Slot) or (self.shape(item) in ((), (1,)) and self.name_of(item) not in self.start)
        }

    def wind(self, cycles: float) -> None:
        """Move every counter on, as if so many more cycles had run."""
        state, now = self.state(), self.scalars()
        for path, pace in self.counters.items():
            if isinstance(state.get(path), Slot):
                state[path].number = now[path] + pace * cycles
            elif path in now:
                self.assign(state[path], now[path] + pace * cycles)
