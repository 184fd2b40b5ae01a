"""What one script did in its first steps, whichever framework it is written in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from portproof.ir.place import Place

WATCH_LONGER = "To reach it, give both scripts a smaller data set, or set `watch` under [train] to more steps."
Places = tuple[Place, ...]
Batch = tuple[np.ndarray | None, ...]  # one array for each slot; validation may lack some


@dataclass(frozen=True)
class Lines:
    taken_at: Places  # where the model takes it
    made_at: Places  # the latest lines that worked on it
    loader: Places
    called_at: Places  # the call of the network that takes it


@dataclass(frozen=True, eq=False)
class BatchTensor:
    """One tensor of the batch."""

    is_target: bool
    meets: tuple[int, ...]  # the sizes of the weights that an input meets first; negative if they are not trained
    carried: bool  # it comes from the model's own earlier results
    first: np.ndarray
    lines: Lines

    @property
    def is_state(self) -> bool:
        """It starts empty, and then holds what the step before has left."""
        return not self.is_target and not self.first.any()


@dataclass(frozen=True)
class RecordedBatches:
    """The batches that reached the model. Large pictures are thinned."""

    batches: tuple[Batch, ...]
    modes: tuple[bool | None, ...]  # whether the model was in training mode; None if it has no modes
    steps: tuple[int, ...]  # the number of updates before each
    is_full: bool  # later ones were not kept
    lines: Lines


@dataclass(frozen=True)
class Rates:
    """Of one group of weights."""

    weights: tuple[str, ...]
    seen: tuple[float, ...]  # at each update
    ahead: Mapping[int, float]  # by update; empty if they can't be foreseen
    held: float = 0.0  # the constant rate at which its step is replayed


@dataclass(frozen=True, eq=False)
class Average:
    """A table that follows a weight."""

    shares: Mapping[int, tuple[float, float]]  # by update: the share of the gap that it closed, and its rounding
    places: Places
    is_read: bool  # by a loss, as a target network is


@dataclass(frozen=True, eq=False)
class RecordedPhase:
    """One loss with the optimizers that minimise it."""

    sizes: tuple[int, ...]  # of the weights that it trains
    slots: tuple[BatchTensor, ...]
    names: tuple[str, ...]  # of the reference's slots
    repeats: int  # batches to each update
    modes: tuple[float | None, ...]  # at each update, how much of the networks is in training mode
    training: RecordedBatches
    validation: RecordedBatches
    backward: Places
    step: Places
    rates: tuple[Rates, ...]
    averages: tuple[Average, ...]
    irregular: Mapping[str, Places]  # what later steps do that the first does not

    def shapes(self, at: int) -> set[tuple[int, ...]]:
        return {np.asarray(batch[at]).shape for batch in self.training.batches}

    def is_constant(self, at: int) -> bool:
        """Whether a tensor is the same in each batch, as in full-batch training."""
        first, *rest = (np.asarray(batch[at]) for batch in self.training.batches)
        return bool(rest) and all(np.array_equal(first, each) for each in rest)


@dataclass(frozen=True)
class History:
    phases: tuple[RecordedPhase, ...]
    order: tuple[int, ...]  # the phase of each update
    epochs: tuple[int, ...]  # the number of updates at each end of an epoch
    has_epochs: bool
    ended: bool  # the script ran to its own end
    total_steps: int | None
    plateau: Mapping[str, float] | None  # the settings of a rate that drops when a metric stalls
    files: tuple[str, ...]  # the user's own, that it ran


def read_history(section: Mapping[str, Any], array: Callable[[str], np.ndarray | None]) -> History:
    """From what portproof_shared.scripts.watch describes."""
    phases = tuple(_phase(each, f"script/{at}", array) for at, each in enumerate(section["phases"]))
    order, epochs, files = (tuple(section[key]) for key in ("order", "epochs", "files"))
    rest = {key: section[key] for key in ("has_epochs", "ended", "total_steps", "plateau")}
    return History(phases, order, epochs, files=files, **rest)


def same_moment(first: tuple[History, RecordedPhase], second: tuple[History, RecordedPhase]) -> Callable[[int], int]:
    """From an update of the first's to the one that is as far through its epochs in the second."""
    lengths = [
        each.order[: each.epochs[0] if each.epochs else 0].count(each.phases.index(phase))
        for each, phase in (first, second)
    ]
    return (lambda step: step * lengths[1] // lengths[0]) if all(lengths) else int


def places(stored: Sequence[Any]) -> Places:
    return tuple(dict.fromkeys(Place(file, line, span=span and tuple(span)) for file, line, span in stored))


def _lines(stored: Mapping[str, Any]) -> Lines:
    return Lines(*(places(stored[key]) for key in ("taken_at", "made_at", "loader", "called_at")))


def _phase(stored: Mapping[str, Any], prefix: str, array: Callable[[str], Any]) -> RecordedPhase:
    def stream(name: str) -> RecordedBatches:
        own, positions = stored[name], range(len(stored["slots"]))
        batches = [tuple(array(f"{prefix}/{name}/{n}/{at}") for at in positions) for n in range(len(own["steps"]))]
        return RecordedBatches(tuple(batches), tuple(own["modes"]), tuple(own["steps"]), own["is_full"], _lines(own))

    slots = [
        BatchTensor(
            each["is_target"], tuple(each["meets"]), each["carried"], array(f"{prefix}/first/{at}"), _lines(each)
        )
        for at, each in enumerate(stored["slots"])
    ]
    rates = [
        Rates(tuple(each["weights"]), tuple(each["seen"]), dict(each["ahead"]), each.get("held", 0.0))
        for each in stored.get("rates", ())
    ]
    averages = [
        Average(
            {update: (share, error) for update, share, error in each["shares"]}, places(each["places"]), each["is_read"]
        )
        for each in stored["averages"]
    ]
    return RecordedPhase(
        tuple(stored["sizes"]), tuple(slots), tuple(stored.get("names", ())), stored["repeats"], tuple(stored["modes"]),
        stream("training"), stream("validation"), places(stored["backward"]), places(stored["step"]), tuple(rates),
        tuple(averages), {what: places(where) for what, where in stored["irregular"].items()},
    )  # fmt: skip
