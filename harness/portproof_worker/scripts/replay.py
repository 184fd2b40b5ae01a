"""A watched script as a side's functions: build, forward, losses and step."""

import abc
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

from portproof_shared.scripts import flow, replay
from portproof_shared.scripts.flow import Value
from portproof_shared.scripts.watch import Phase, Update, Watch, sum_of

Given = Dict[Value, Any]
Counterpart = Tuple[List[Value], Dict[Value, Value]]


class PhaseReplay(abc.ABC):
    """Each phase is replayed from its own inputs, whatever the script shares between them, as the port's will be."""

    def __init__(self, watch: Watch) -> None:
        self.phases = watch.phases
        self.learnt = sum_of(phase.weights for phase in self.phases)
        kept = [[phase.slots[at] for at in phase.kept] for phase in self.phases]
        self.names = replay.slot_names([[slot.is_target for slot in slots] for slots in kept])
        self.slots = {
            phase: {slot.value: name for slot, name in zip(slots, names)}
            for phase, slots, names in zip(self.phases, kept, self.names)
        }
        self.outputs = {phase: flow.outputs(phase.roots, self.learnt, self.slots[phase]) for phase in self.phases}
        self.groups = self._fewest_groups()
        self.has_evaluation = False
        self.ahead: Dict[int, List[Tuple[int, float]]] = {}  # by optimizer, rates that were read while it ran
        self.rates = {key: max(map(max, rates)) for phase in self.phases for key, rates in phase.rates.items()}

    def _fewest_groups(self) -> List[Tuple[Phase, Tuple[str, ...], List[int]]]:
        """The forward pass runs each network once if it can, so that stored statistics move once."""
        groups = [
            (phase, read, positions)
            for phase in reversed(self.phases)
            for read, positions in replay.output_groups(self.outputs[phase], self.slots[phase], phase.roots).items()
        ]
        weights = [sum_of(self.outputs[phase][at].weights for at in positions) for phase, _, positions in groups]
        chosen, left = [], sum_of(weights) & self.learnt
        while left:
            best = max(range(len(groups)), key=lambda at: bin(weights[at] & left).count("1"))
            chosen.append(groups[best])
            left &= ~weights[best]
        return chosen

    def counterpart(self, phase: Phase, roots: List[Value]) -> Optional[Counterpart]:
        """In another call of the phase's networks: the same outputs, and where each input enters."""
        slots, outputs, places = flow.slots(flow.ancestry(roots)), self.outputs[phase], {}
        needed = {source for value in outputs for source in flow.sources(value) if source in self.slots[phase]}
        # A label that no output reads has no place there, though a constant may have its shape.
        for own in (slot for slot in phase.slots if slot.value in needed):
            fitting = [slot for slot in slots if slot.value is own.value] or [
                slot
                for slot in slots
                if slot.meets == own.meets and _fits(slot.value, own.value) and slot.value not in self.slots[phase]
            ]
            if fitting:
                slots.remove(fitting[0])
                places[own.value] = fitting[0].value
        found = flow.outputs(roots, self.learnt, set(places.values()))
        is_alike = len(found) == len(outputs) and all(map(_fits, found, outputs)) and needed <= set(places)
        return (found, places) if is_alike else None

    def functions(self) -> Dict[str, Callable[..., Any]]:
        return {"build": self.build, "forward": self.forward, "losses": self.losses, "step": self.step}

    def given(self, phase: Phase, batch: Mapping[str, Any]) -> Given:
        return {value: batch[name] for value, name in self.slots[phase].items()}

    def forward(self, model: Any, training: bool, **batch: Any) -> Any:
        made = [self.run_outputs(model, phase, at, self.given(phase, batch), training) for phase, _, at in self.groups]
        return replay.by_path([tensor for tensors in made for tensor in tensors])

    def losses(self, model: Any, **batch: Any) -> Dict[str, Any]:
        return replay.by_term([self.run_loss(model, phase, self.given(phase, batch)) for phase in self.phases])

    @abc.abstractmethod
    def build(self) -> Any: ...

    @abc.abstractmethod
    def step(self, model: Any, optimizer: Any, **batch: Any) -> Any:
        """One update of each phase, at a constant rate."""

    @abc.abstractmethod
    def run_outputs(
        self, model: Any, phase: Phase, positions: List[int], given: Given, training: bool
    ) -> List[Any]: ...

    @abc.abstractmethod
    def run_loss(self, model: Any, phase: Phase, given: Given) -> Any:
        """No gradient reaches the weights of the other phases."""

    @abc.abstractmethod
    def open(self, functions: Any, job: Mapping[str, Any]) -> Any:
        """The side."""

    @abc.abstractmethod
    def weight_names(self, side: Any, update: Update) -> List[str]: ...

    @abc.abstractmethod
    def scheduled(self, update: Update) -> Optional[Callable[[int], float]]:
        """The rate by step, where it follows from a count."""


def _fits(value: Value, own: Value) -> bool:
    return value.shape[1:] == own.shape[1:] and value.shape[:1] in (own.shape[:1], (None,))


UNFOLLOWED_GRADIENTS = (
    "The reference's optimizer is given gradients that don't come straight from one backward pass, as when they are "
    "accumulated in variables or averaged over devices, so its step can't be replayed."
)
