"""The two sides' learning rates, from the first step to the millionth."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.optim import lr_scheduler

from portproof.checks.updates.clock import Clock, read_schedulers
from portproof.checks.updates.lines import one_of, setting_lines
from portproof.checks.updates.schedule_fixes import agreement, matching_scheduler
from portproof.checks.updates.sides import GroupPair, Sides, number
from portproof.checks.updates.training import Schedule
from portproof.ir.place import Place
from portproof.report.finding import Finding
from portproof_shared.training_probes import EVERY_STEP_UP_TO


@dataclass(frozen=True)
class Rates:
    """How one pair of groups' schedules compare."""

    factor: float  # the port's rates over the reference's, apart from any difference in shape
    findings: list[Finding] = field(default_factory=list)
    limit: int | None = None  # the last step compared, if the schedules may go on to differ


def compare_schedules(sides: Sides, pair: GroupPair) -> Rates:
    schedule, clock = pair.reference.schedule, pair.port.clock
    if not clock.seen or not max(schedule.rates):
        return Rates(1.0)
    table, whole = clock.rates(schedule.steps)
    port = np.array([rates[pair.port.index] for rates in table])
    steps, reference = np.array(schedule.steps[: len(port)]), np.array(schedule.rates[: len(port)])
    limit = None if whole and schedule.whole else int(steps[-1])
    peak = int(reference.argmax())
    factor = float(port[peak] / reference[peak]) if port[peak] > 0 and reference[peak] > 0 else 1.0
    built, base = clock.built[pair.port.index], clock.base[pair.port.index]
    # An exponential decay that runs one step ahead looks like a lower rate, but the optimizer's own is right.
    base_is_right = bool(clock.schedulers) and math.isclose(base, reference[peak], rel_tol=1e-3)
    if agreement(reference * (1.0 if base_is_right else factor), port).all():
        return Rates(factor, [], limit)

    # Where both start at their highest, a wrong first rate is a mistake of its own.
    factor = base / reference[0] if peak == 0 and base == built >= port.max() * 0.999 > 0 else 1.0
    same = agreement(reference * factor, port)
    slight = _slight_difference(clock, steps, reference * factor, port, same)
    first = int(np.argmin(same))
    worst = int(np.argmax(np.abs(port - reference * factor) * ~same))
    said = "; ".join(
        f"at step {steps[at]:,} it is {port[at]:.4g}, not {reference[at] * factor:.4g}" for at in sorted({first, worst})
    )
    fields: dict[str, Any] = {"error": float(abs(port[worst] - reference[worst] * factor) / (reference.max() * factor))}
    scheduler = matching_scheduler(schedule)
    fix = (
        f"Use {scheduler.text}." if scheduler else f"Write the reference's schedule as a LambdaLR: {_table(schedule)}."
    )
    where = _lines(sides, pair)
    if slight:
        message = f"{slight}: {said}."
        warning = sides.finding("framework", pair.weights, message, fix, "warning", where=where, **fields)
        return Rates(factor, [warning], limit)

    message = f"The port's learning rate leaves the reference's: {said}."
    if scheduler:
        fields["error_after_fix"] = scheduler.error
    if (stepping := _stepping(clock)) and schedule.changes:
        regular, _ = read_schedulers(clock.schedulers, [int(step) for step in steps])
        rates = np.array([rates[pair.port.index] for rates in regular])
        expected = reference[: len(rates)] * factor
        if len(rates) and agreement(expected, rates).all():
            message, fix = (
                f"{stepping}, so the rate is wrong: {said}.",
                "Call scheduler.step() once, after optimizer.step().",
            )
            where = (*clock.tick_lines[:2], *sides.step_lines()[:1], *where)
            where = (*dict.fromkeys(clock.tick_lines), *where) if len(set(clock.tick_lines)) > 1 else where
            fields["error_after_fix"] = float(np.abs(rates - expected).max() / expected.max())
        else:
            fix += " Call scheduler.step() once, after optimizer.step()."
    return Rates(factor, [sides.finding("schedule", pair.weights, message, fix, where=where, **fields)], limit)


def _slight_difference(clock: Clock, steps: np.ndarray, reference: np.ndarray, port: np.ndarray, same: Any) -> str:
    """The two ways in which a schedule with the reference's own numbers differs by PyTorch's conventions."""
    off = np.flatnonzero(~same)
    one_step_early = (
        off[-1] + 1 < len(steps)
        and steps[off[0]] >= EVERY_STEP_UP_TO
        and bool((steps[off + 1] == steps[off] + 1).all() and same[off + 1].all() and same[off - 1].all())
        and bool(agreement(reference[off + 1], port[off]).all())
    )
    if one_step_early:
        return "The port's rate drops at each boundary, and the reference's one step after it"
    parts = [part for scheduler in clock.schedulers for part in getattr(scheduler, "_schedulers", [scheduler])]
    settled = reference[off[0] - 1 :]
    if off[0] and isinstance(parts[-1] if parts else None, lr_scheduler.CosineAnnealingLR):  # noqa: SIM102
        if np.ptp(settled) <= 1e-4 * reference.max() < reference.max() - settled[0]:
            return "CosineAnnealingLR rises again after T_max, where the reference's rate stays at its floor"
    return ""


def _stepping(clock: Clock) -> str:
    """What is unusual in how the scheduler is stepped, if anything."""
    counts = [clock.ticks_before(update) for update in range(3)]
    if not clock.schedulers or clock.hand_lines or counts == [0, 1, 2]:
        return ""
    if not clock.ticks:
        return "The scheduler is never stepped"
    pace = counts[2] - counts[1]
    if pace == 1:
        return "The scheduler steps before the optimizer"
    return f"The scheduler steps {pace} times for each update" if pace else "The scheduler misses some updates"


def _lines(sides: Sides, pair: GroupPair) -> tuple[Place, ...]:
    clock, schedule = pair.port.clock, pair.reference.schedule
    made = sides.comparison.build_log.schedulers.get(clock.optimizer, [])
    calls = list(dict.fromkeys(clock.hand_lines or [places[0] for places in made if places]))
    known = [*schedule.marks, *(mark + 1 for mark in schedule.marks), *_levels(schedule.rates), 0.5, 1, 2, math.pi]
    is_known = one_of(known)
    found = setting_lines(calls, (), lambda value: bool(value) and not is_known(value))
    return (*found, *calls, *clock.tick_lines[:1], *sides.optimizer_lines(pair.port))


def _levels(rates: Sequence[float]) -> list[float]:
    return [level / scale for level in (rates[0], max(rates), rates[-1]) for scale in (1, max(rates))]


def _table(schedule: Schedule) -> str:
    """A few of the reference's rates, where they change most."""
    changes = np.abs(np.diff(schedule.rates, prepend=np.inf))
    chosen = sorted(np.argsort(-changes)[:5])
    return ", ".join(f"{number(schedule.rates[at])} at step {schedule.steps[at]:,}" for at in chosen)
