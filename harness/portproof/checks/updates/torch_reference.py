"""How a reference that is itself an nn.Module learns: what the worker records of a TensorFlow one."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from portproof.checks.references import tensors
from portproof.checks.updates.clock import numbers_in
from portproof.checks.updates.dry_steps import DrySteps, ParameterGroup
from portproof.checks.updates.first_steps import batches_of
from portproof.checks.updates.step_terms import decays_in_step
from portproof.checks.updates.trainer import Trainer
from portproof.checks.updates.training import Group, Run, Schedule, Training
from portproof.errors import UserError
from portproof.observe.record.program import Program
from portproof_shared.training_probes import pattern, rule_rates, schedule_steps

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison


def examine_reference(comparison: Comparison, program: Program) -> Training:
    reference = comparison.reference
    start = {name: torch.as_tensor(reference.value(name, "probe")) for name in reference.weights}
    has_losses = "losses" in reference.passes
    learning = [name for name, weight in reference.weights.items() if weight.trainable]
    observed = reference.observed("losses", "probe") if has_losses else None
    if observed and observed.gradients and not program.functions.has("step"):
        learning = [name for name in learning if name in observed.gradients]
    program.load(start)
    try:
        patterns = {name: pattern(name, reference.weights[name].shape) for name in learning}
        steps = DrySteps(program, tensors(reference.batch("losses" if has_losses else "eval")), patterns)
        if not steps.weights:
            raise UserError(f"The training step of {program.functions.label} gives no gradient to an optimizer.")
        decays, runs = decays_in_step(steps), []
        for number in range(2 if has_losses and comparison.settings.train.steps else 0):
            batches = batches_of(comparison, comparison.settings.train.steps, number)
            runs.append(Run(Trainer(program, start, [tensors(batch) for batch in batches]).run()))
    finally:
        program.restore()
    groups = [_group(group, steps) for group in steps.groups if group.clock.seen]
    return Training(steps.weights, groups, steps.own_step, runs, decays)


def _group(group: ParameterGroup, dry: DrySteps) -> Group:
    marks = numbers_in(group.clock.schedulers)
    steps = schedule_steps(marks)
    table, whole = group.clock.rates(steps)
    schedule = Schedule(steps[: len(table)], [rates[group.index] for rates in table], marks, whole)
    weights = tuple(name for name in group.weights if name in dry.weights)
    return Group(weights, group.response(rule_rates(schedule.rates)), schedule)
