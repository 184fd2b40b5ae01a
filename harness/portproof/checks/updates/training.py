"""How one side learns, as plain data; and reading that from a trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from portproof.checks.updates.fitting import Response
from portproof.frontends.trace.file import Trace
from portproof_shared.training_probes import Description, rule_rates


@dataclass(frozen=True)
class Schedule:
    """The rate at chosen updates of one optimizer, counted from 0."""

    steps: Sequence[int]
    rates: Sequence[float]
    marks: Sequence[float] = ()  # the numbers that it is written with
    whole: bool = True  # read to the far end, not just as far as the step was run

    @property
    def changes(self) -> bool:
        return max(self.rates) > min(self.rates)


@dataclass(frozen=True, eq=False)
class Group:
    """Weights of the reference that learn by one rule."""

    weights: tuple[str, ...]
    response: Response
    schedule: Schedule


@dataclass(frozen=True)
class Run:
    """The reference's first steps on one series of batches."""

    curves: Mapping[str, Sequence[float]]
    draws: Callable[[int], Mapping[str, np.ndarray]] = lambda step: {}
    shared: bool = True  # its steps made no random draws beyond these


@dataclass(frozen=True)
class Training:
    weights: Mapping[str, Description]  # see training_probes.examine_step; "pace" is updates for each call of step
    groups: Sequence[Group]
    own_step: bool
    runs: Sequence[Run] = field(default_factory=list)
    decays_in_step: Mapping[str, float] | None = None  # see step_terms; None if its own step can't be looked into


def read_training(trace: Trace, section: Mapping[str, Any]) -> Training:
    groups = []
    for index, group in enumerate(section["groups"]):
        moves = trace.array(f"training/moves/{index}")
        response = Response(group["kind"], group["settings"], group["around"], rule_rates(group["rates"]), moves)
        schedule = Schedule(group["steps"], group["rates"], group["marks"], group["whole"])
        groups.append(Group(tuple(group["weights"]), response, schedule))

    def run(number: int, stored: Mapping[str, Any]) -> Run:
        def draws(step: int) -> dict[str, np.ndarray]:
            return {key: trace.array(f"training/draws/{number}/{step}/{key}") for key in stored["draws"][step]}

        return Run(stored["curves"], draws, stored["shared"])

    runs = [run(number, stored) for number, stored in enumerate(section["runs"])]
    return Training(section["weights"], groups, section["own_step"], runs, None if section["own_step"] else {})
