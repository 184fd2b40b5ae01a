"""The `updates` check: optimizers, schedules, clipping, constraints, the user's own step, and the first steps."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from portproof.checks.references import TorchReference
from portproof.checks.updates.clipping import clipping_findings
from portproof.checks.updates.constraints import constraint_findings
from portproof.checks.updates.coverage import coverage_findings
from portproof.checks.updates.dry_steps import NEGLIGIBLE, DrySteps
from portproof.checks.updates.first_steps import first_steps
from portproof.checks.updates.optimizers import optimizers_of
from portproof.checks.updates.penalties import judge_rules
from portproof.checks.updates.rule_findings import Rules
from portproof.checks.updates.schedules import compare_schedules
from portproof.checks.updates.sides import Sides, folded
from portproof.checks.updates.torch_reference import examine_reference
from portproof.checks.updates.training import Training, read_training
from portproof.errors import UserError
from portproof.observe.events.order import order_findings
from portproof.report.finding import Finding, Outcome
from portproof_shared.memory import Room
from portproof_shared.training_probes import Arrays, pattern

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

_SWITCH_ON = "Return (model, optimizer) from build() to compare how they learn."


def check(comparison: Comparison) -> Outcome:
    reference = comparison.reference
    if isinstance(reference, TorchReference):
        section: dict[str, Any] = {}
        has_optimizer = bool(optimizers_of(reference.program))
    else:
        section = reference.trace.section("training") or {"failure": "The trace was recorded without this check."}
        has_optimizer = not section.get("absent")
    has = {"port": bool(optimizers_of(comparison.port)), "reference": has_optimizer}
    # A hook on the weights may stand for the reference's clipping. Dry steps run through it, and so judge it.
    hooks = [finding for finding in comparison.findings if "weight_hooks" in finding.evidence and has["reference"]]
    if hooks and has["port"]:
        comparison.ledger.owe("updates", "the whole check").stands_for(key for each in hooks for key in each.explains)
        comparison.findings[:] = [finding for finding in comparison.findings if finding not in hooks]
    if hooks and not has["port"]:
        return Outcome(incomplete={"updates": f"A hook on the port's weights changes their gradients. {_SWITCH_ON}"})
    if lacking := [side for side in has if not has[side]]:
        who = "Neither side has an" if len(lacking) == 2 else f"The {lacking[0]} has no"
        return Outcome(skipped={"updates": f"{who} optimizer. {_SWITCH_ON}"})
    if "failure" in section:
        return Outcome(incomplete={"updates": section["failure"]})

    outcome = Outcome()
    try:
        Room().require_training(comparison.port.size)
        if isinstance(reference, TorchReference):
            training = examine_reference(comparison, reference.program)
        else:
            training = read_training(reference.trace, section)
        _compare(_sides(comparison, training), outcome)
    except UserError as error:
        outcome.incomplete["updates"] = str(error)
    return outcome


def _sides(comparison: Comparison, reference: Training) -> Sides:
    program, passes = comparison.port, comparison.reference.passes
    program.load(comparison.weights("probe"))
    batch = comparison.port_batch(comparison.reference.batch("losses" if "losses" in passes else "eval"))
    port = DrySteps(program, batch, _patterns(comparison))
    _withdraw_trainable(comparison, reference, port)
    blamed = {name for finding in comparison.findings if finding.cause == "trainable" for name in finding.port}
    pairs = {
        name: others
        for name, others in comparison.mapping.pairs.items()
        if name not in blamed and name.rpartition(".")[0] not in blamed
    }
    return Sides(comparison, reference, port, pairs)


def _patterns(comparison: Comparison) -> Arrays:
    """The reference's made-up values in the port's layout, so that both sides' results can be compared by cell."""
    mapping, shapes = comparison.mapping, comparison.reference.weights
    patterns = {}
    for name, weight in comparison.port.weights.items():
        if not weight.trainable:
            continue
        values = np.zeros(1)
        if mapping.of_port(name):
            values = mapping.value(name, lambda other: torch.as_tensor(pattern(other, shapes[other].shape))).numpy()
        if not values.all():
            values = np.where(values == 0, NEGLIGIBLE * pattern(name, weight.shape), values).reshape(weight.shape)
        patterns[name] = np.asarray(values, dtype=np.float32, order="C")
    return patterns


def _withdraw_trainable(comparison: Comparison, reference: Training, port: DrySteps) -> None:
    """Leaving a weight out of the optimizer freezes it too. If neither side updates it, they agree."""

    pairs = comparison.mapping.pairs

    def is_moot(finding: Finding) -> bool:
        named = set(finding.port)
        weights = [name for name in pairs if name in named or name.rpartition(".")[0] in named]
        theirs = [other for name in weights for other in pairs[name]]
        return bool(weights) and port.weights.keys().isdisjoint(weights) and reference.weights.keys().isdisjoint(theirs)

    moot = [item for item in comparison.findings if item.cause == "trainable" and is_moot(item)]
    comparison.ledger.owe("updates", "the whole check").stands_for(key for each in moot for key in each.explains)
    comparison.findings[:] = [item for item in comparison.findings if item.cause != "trainable" or not is_moot(item)]


def _compare(sides: Sides, outcome: Outcome) -> None:
    order = {
        finding.cause: finding for finding in reversed(order_findings(sides.port.log, sides.port.names, "updates"))
    }
    findings = []
    if uncleared := order.get("zero-grad"):
        # The count of steps in the watcher's words means nothing for three dry ones.
        findings.append(replace(uncleared, message=re.sub(r", in \d+ of \d+ steps", "", uncleared.message)))
    findings += coverage_findings(sides, wiped=any(step.wiped for step in sides.port.log.steps))
    clipping = clipping_findings(sides, order.get("clipping"))
    findings += clipping + constraint_findings(sides)

    measured, limits, by_group = [], [], []
    with sides.comparison.port.functions.running(f"The optimizer of {sides.comparison.port.functions.label}"):
        for pair in sides.group_pairs():
            rates = compare_schedules(sides, pair)
            by_group += rates.findings
            limits += [] if rates.limit is None else [rates.limit]
            measured.append(Rules.measure(pair, rates.factor))
    by_group += judge_rules(sides, measured)
    findings += folded(by_group, _mistake)
    outcome.findings = findings
    if limits:
        outcome.remarks.append(
            f"Learning rates were compared only up to step {min(limits):,}: one side's can't be wound further forward."
        )
    if not measured and not sides.comparison.fails([*findings, *sides.comparison.findings]):
        outcome.incomplete["updates"] = (
            "No weight that the port's optimizer holds is paired with one of the reference's."
        )
    if not sides.reference.runs or not sides.comparison.port.functions.has("losses"):
        return

    obstacle = ""
    if any(clock.hand_lines or clock.may_tick_later for clock in sides.port.clocks.values()) or not all(
        group.schedule.whole or len(group.schedule.steps) > 100 for group in sides.reference.groups
    ):
        obstacle = "a step sets its rate from a count that can't be started again"
    elif clipping or not all(rules.agree or (rules.port and rules.reference) for rules in measured):
        obstacle = "a `framework` difference can't be corrected"
    steps = first_steps(sides, measured, findings, obstacle)
    outcome.curves, outcome.findings = (
        steps.curves,
        [_with_effect(item, steps.gap) for item in findings] + steps.findings,
    )
    outcome.remarks += steps.remarks


def _mistake(finding: Finding) -> object:
    """Groups that are wrong through one line share a finding."""
    if finding.cause == "framework":
        return finding.message.partition(";")[0].partition(":")[0]
    return finding.cause, finding.where[:1]


def _with_effect(finding: Finding, gap: float | None) -> Finding:
    if finding.cause != "framework" or gap is None:
        return finding
    return replace(finding, message=f"{finding.message} In the first steps the two sides' losses differ by {gap:.1e}.")
