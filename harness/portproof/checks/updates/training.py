"""How the reference learns, as plain data: read from a trace, or measured here if it is an nn.Module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from portproof.checks.updates.rules import Response
from portproof.checks.updates.stub import Stub
from portproof.checks.updates.trainer import TorchTrainer
from portproof.checks.updates.walk import group_of, may_change_rates, walk
from portproof.errors import UserError
from portproof.frontends.reference import tensors
from portproof.frontends.trace.file import Trace
from portproof.observe.record.program import Program
from portproof_shared import experiments
from portproof_shared.batches import make_batch, padded
from portproof_shared.training_probes import (
    Arrays,
    Description,
    pattern,
    positions,
    schedule_steps,
    stub_rates,
    thinned,
    walked_schedule,
)

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison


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
class Measured:
    """What experiments.record found."""

    learning: Sequence[str]
    length: int  # calls of the step in one cycle
    counts_steps: bool
    keep: float
    counts: Sequence[int]  # the cycles whose gradient is among the samples
    is_of_losses: bool  # each of those is the gradient of the losses' total
    moves: int  # how many samples there are of whole steps
    first: int  # and of gradients at the weights as built
    averages: Sequence[tuple[int, experiments.Shares]]
    window: int
    curves: Mapping[str, Sequence[float]]
    samples: Callable[[str], Arrays]
    most: int = 256  # elements of one weight in a sample that the port is held to


@dataclass(frozen=True)
class Training:
    weights: Mapping[str, Description]  # see experiments.Treatment; empty if the step has no optimizer object
    groups: Sequence[Group]
    own_step: bool
    measured: Measured | None  # None in a trace from before these experiments


def read_training(trace: Trace, section: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Training:
    groups = []
    for index, group in enumerate(section["groups"]):
        moves = trace.array(f"training/moves/{index}")
        rates = stub_rates(group["rates"])[: len(moves)]
        response = Response(group["kind"], group["settings"], group["around"], rates, moves)
        schedule = Schedule(group["steps"], group["rates"], group["marks"], group["whole"])
        groups.append(Group(tuple(group["weights"]), response, schedule))

    def samples(key: str) -> Arrays:
        names = section["measured"]["samples"][key]
        most = Measured.most if key.startswith("first/") else section["measured"].get("most", Measured.most)
        ends = np.cumsum([len(thinned(positions(int(np.prod(shapes[name]))), most)) for name in names])
        return dict(zip(names, np.split(trace.array(f"training/samples/{key}").astype(float), ends), strict=False))

    measured = Measured(**{**section["measured"], "samples": samples}) if "measured" in section else None
    return Training(section["weights"], groups, section["own_step"], measured)


def batch_of(comparison: Comparison, index: int) -> dict[str, np.ndarray]:
    """In the reference's layout. Rows from a file come from the fixed batch, since the file may be gone."""
    reference, project = comparison.reference, comparison.project
    if reference.trace is None:
        specs, seed = padded(project.input_specs() + project.target_specs()), comparison.options.seed
    else:
        model = reference.trace.section("model")
        specs, seed = model["inputs"] + model["targets"], model["seed"]
    rolled = {
        name: np.roll(rows, -index, axis=0) if rows.ndim else rows for name, rows in reference.batch("eval").items()
    }
    return rolled | make_batch([spec for spec in specs if not spec.get("file")], seed, index)


def measure_reference(comparison: Comparison, program: Program) -> Training:
    reference, settings = comparison.reference, comparison.settings.train
    start = {name: torch.as_tensor(reference.value(name, "probe")) for name in reference.weights}
    patterns = {name: pattern(name, weight.shape) for name, weight in reference.weights.items() if weight.trainable}
    try:
        with TorchTrainer(program, start, patterns, lambda index: tensors(batch_of(comparison, index))) as trainer:
            treated = experiments.treatment(trainer)
            if not trainer.learning:
                raise UserError(f"The training step of {program.functions.label} updates no weight of the model.")
            built = {name: reference.value(name, "built") for name in patterns}
            found, samples = experiments.record(trainer, treated, built, settings.steps)
            marks, rates = trainer.marks(), {name: [each.rate] for name, each in treated.arrivals.items()}
            if changes := may_change_rates(trainer) and bool(rates):
                rates = walk(
                    trainer, settings.total_steps or max([1000, *(m * 5 // 4 for m in marks if m <= 2e5)])
                ).rates
            groups = []
            for own in port_groups(trainer, treated):
                series, steps = rates[own.weights[0]], schedule_steps()
                schedule = (
                    Schedule(**walked_schedule(series, marks)) if changes else Schedule(steps, series * len(steps))
                )
                groups.append(Group(own.weights, own.response(stub_rates(schedule.rates)), schedule))
    finally:
        program.restore()
    return Training(treated.weights, groups, trainer.own_step, Measured(**found, samples=samples.__getitem__))


@dataclass(frozen=True, eq=False)
class PortGroup:
    """Parameters of one optimizer group that the step also treats alike."""

    weights: tuple[str, ...]
    stub: Stub
    around: Mapping[str, float]
    is_vector: bool
    renewed: bool

    def response(self, rates: Sequence[float], **around: float) -> Response:
        return self.stub.response(rates, {**self.around, **around}, self.is_vector, self.renewed)


def port_groups(trainer: TorchTrainer, treated: experiments.Treatment) -> list[PortGroup]:
    trainer.restart()
    members: dict[Any, list[str]] = {}
    find = functools.cache(
        lambda optimizer: {id(p): group for group in optimizer.param_groups for p in group["params"]}
    )
    for name in treated.weights:
        arrival, parameter = treated.arrivals[name], trainer.program.tensor(name)
        group, around = find(arrival.optimizer)[id(parameter)], tuple(experiments.around(treated, name).items())
        # PyTorch's own rules go element by element.
        is_vector = parameter.ndim < 2 and type(arrival.optimizer).__name__ not in _ELEMENTWISE
        members.setdefault((id(group), around, arrival.is_sparse, is_vector), []).append(name)
    groups = []
    for (_, around, is_sparse, is_vector), names in members.items():
        optimizer = treated.arrivals[names[0]].optimizer
        stub = Stub(optimizer, group_of(optimizer, trainer.program.tensor(names[0])), is_sparse)
        groups.append(PortGroup(tuple(names), stub, dict(around), is_vector, treated.renewed))
    return groups


_ELEMENTWISE = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")
