"""What `updates` owes, and the order in which it is measured."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from portproof.checks.updates import (
    averages,
    clipping,
    constraints,
    coverage,
    gradient,
    rule_findings,
    schedules,
    whole,
)
from portproof.checks.updates.sides import CHECK, Sides, port_trainer
from portproof.checks.updates.trainer import optimizers_of
from portproof.checks.updates.training import Training, measure_reference, read_training
from portproof.errors import UserError
from portproof.observe.record.program import Program
from portproof.report.finding import Outcome
from portproof_shared.memory import Room

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

_SWITCH_ON = "Return (model, optimizer) from build(), or define step(), to compare how they learn."
_AT_THE_OPTIMIZER = (coverage.PACE, clipping.SUBJECT, constraints.SUBJECT, rule_findings.SUBJECT, schedules.SUBJECT)
_NOT_IN_OLD_TRACES = (gradient.SUBJECT, clipping.SUBJECT, constraints.SUBJECT, averages.SUBJECT)
_SUBJECTS = (coverage.LEARNING, coverage.CLEARING, gradient.SUBJECT, *_AT_THE_OPTIMIZER, averages.SUBJECT)


def declare(comparison: Comparison) -> None:
    ledger, section = comparison.ledger, _section(comparison)
    trains = {"port": _trains(comparison.port), "reference": not section.get("absent")}
    # Most saved Keras models are compiled, whether or not their port is meant to train.
    is_compiled = section.get("compiled", comparison.reference.losses_source == "compiled")
    if comparison.settings.port.inference:
        ledger.skip(CHECK, "", "The port is for inference only.")
    elif not trains["port"] and (is_compiled or not trains["reference"]):
        who = "The port has no" if trains["reference"] else "Neither side has an"
        ledger.skip(CHECK, "", f"{who} optimizer. {_SWITCH_ON}")
    elif not all(trains.values()):
        has, lacks = sorted(trains, key=lambda side: not trains[side])
        ledger.leave(CHECK, f"The {has} has an optimizer, and the {lacks} has none. {_SWITCH_ON}")
    else:
        for subject in _SUBJECTS:
            ledger.owe(CHECK, subject)


def check(comparison: Comparison) -> Outcome:
    outcome = Outcome()
    if not any(each.is_open for each in comparison.ledger.of(CHECK)):
        return outcome
    Room().require_training(comparison.port.size)
    reference = _training(comparison)
    with port_trainer(comparison, "probe") as port:
        with comparison.port.functions.running(f"The optimizer of {comparison.port.functions.label}"):
            sides = Sides(comparison, reference, port)
        try:
            _measure(sides, outcome)
        except UserError as problem:
            comparison.ledger.leave(CHECK, str(problem))
    return outcome


def _measure(sides: Sides, outcome: Outcome) -> None:
    findings, measured = outcome.findings, sides.reference.measured
    if measured is None:
        for subject in _NOT_IN_OLD_TRACES:
            sides.skip(subject, "The trace is from an earlier portproof. Record it again.")
    findings += coverage.check(sides)
    excess = gradient.measure(sides, findings) if measured else gradient.Excess()
    if not (sides.reference.weights and sides.port.optimizers):
        whole.without_optimizer(sides, excess, _AT_THE_OPTIMIZER)
    elif not any(True for _ in sides.group_pairs()):
        for subject in _AT_THE_OPTIMIZER:
            sides.owe(subject).leave(
                "No weight that the port's step updates is paired with one that the reference's does."
            )
    else:
        findings += coverage.pace(sides)
        findings += clipping.check(sides) + constraints.check(sides) if measured else []
        factors = schedules.check(sides, outcome)
        findings += rule_findings.check(sides, factors, excess)
    if measured:
        findings += gradient.judge(sides, excess) + averages.check(sides)
        whole.check(sides, outcome, excess)
        clipping.weigh_hooks(sides)


def _trains(program: Program) -> bool:
    return program.optimizer is not None or bool(optimizers_of(program)) or program.functions.has("step")


def _section(comparison: Comparison) -> Mapping[str, Any]:
    reference = comparison.reference
    if reference.trace is None:
        return {"absent": not (reference.program and _trains(reference.program))}
    return reference.trace.section("training") or {"failure": "The trace was recorded without this check."}


def _training(comparison: Comparison) -> Training:
    reference, section = comparison.reference, _section(comparison)
    if "failure" in section:
        raise UserError(section["failure"])
    if reference.program is not None:
        return measure_reference(comparison, reference.program)
    assert reference.trace is not None
    return read_training(reference.trace, section, {name: weight.shape for name, weight in reference.weights.items()})
