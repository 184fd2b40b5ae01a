"""The two sides' learning rates over the whole run."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.optim import lr_scheduler

from portproof.checks.updates.lines import calls_of, one_of, wrong_numbers
from portproof.checks.updates.schedule_fixes import agreement, matching_scheduler
from portproof.checks.updates.sides import GroupPair, Sides, folded, number
from portproof.checks.updates.training import Schedule
from portproof.checks.updates.walk import MOST_SECONDS, Walk, is_from_scheduler, may_change_rates, walk
from portproof.ir.place import Place
from portproof.observe.events.rates import rates_ahead
from portproof.observe.record.program import each_of
from portproof.report.finding import Finding, Outcome
from portproof.report.text import some_of
from portproof.source.edits import Insert, Move, Remove, Replace
from portproof.source.reading import read, syntax
from portproof_shared.ownership import owner
from portproof_shared.training_probes import EVERY_STEP_UP_TO

SUBJECT = "learning rates"
_LIMIT = 2e-3
_OPEN_RUN = 10_000  # updates compared of a schedule that has no end and names no larger number
_LONGEST_GUESS = 200_000  # a larger number in the port's code is not taken for a step


@dataclass(frozen=True)
class _Rates:
    """One pair of groups' rates at the steps where both are known."""

    pair: GroupPair
    steps: np.ndarray
    reference: np.ndarray
    port: np.ndarray


def check(sides: Sides, outcome: Outcome) -> dict[str, float]:
    """Returns, by weight, the port's rate over the reference's, apart from any difference in their courses."""
    pairs, port, owed = list(sides.group_pairs()), sides.port, sides.owe(SUBJECT)
    total = sides.comparison.settings.train.total_steps
    last = total or max(_run_length(sides, pair.reference.schedule) for pair in pairs)
    if may_change_rates(port):
        sides.comparison.options.progress(f"Following the learning rate for {last:,} steps")
        walked = walk(port, last)
    else:
        last = total or max(pair.reference.schedule.steps[-1] for pair in pairs) + 1
        walked = Walk({})
    factors: dict[str, float] = {}
    findings = []
    for pair in pairs:
        name, schedule = pair.weights[0], pair.reference.schedule
        series = walked.rates.get(name)
        steps = np.array([step for step in schedule.steps if step < min(len(series) if series else last, last)])
        ours = np.array([series[step] if series else sides.treated.arrivals[name].rate for step in steps])
        rates = _Rates(pair, steps, np.array(schedule.rates[: len(steps)]), ours)
        factor = _factor(sides, rates)
        factors |= dict.fromkeys(pair.weights, factor)
        # Each rate counts in units of itself, down to where TensorFlow's float32 and people's constants give out.
        errors = (ours / factor - rates.reference) / (rates.reference + 1e-2 * (max(schedule.rates) or 1.0))
        if not owed.hold(np.abs(errors).max(), _LIMIT):
            finding = _finding(sides, replace(rates, reference=rates.reference * factor), walked)
            findings.append(((finding.cause, finding.where[:1]), finding.explaining(owed)))
        _show(outcome, rates, last if series else total or _run_length(sides, schedule))
    outcome.findings += folded(findings) or list(_the_rest(sides, pairs, walked, last))
    return factors


def _end(schedule: Schedule) -> int | None:
    """The update from which the rate stays as it is."""
    rates = np.array(schedule.rates)
    moving = np.flatnonzero(np.abs(rates - rates[-1]) > 1e-6 * rates.max())
    end = schedule.steps[moving[-1] + 1] if moving.size else 0
    return end if schedule.whole and end < 0.9 * schedule.steps[-1] else None


def _run_length(sides: Sides, schedule: Schedule) -> int:
    """Somewhat past the last step at which either side's schedule may turn."""
    end, own = _end(schedule), [mark for mark in sides.port.marks() if mark <= _LONGEST_GUESS]
    named = [mark for mark in schedule.marks if mark <= (end or math.inf)]
    # An exponential decay comes to an end only in rounding.
    is_named = end is not None and end <= 1.1 * sum(named) + 3
    length = 1.1 * (end or 0) if is_named else min(end or math.inf, max([_OPEN_RUN, *(2.1 * mark for mark in named)]))
    length = max([500, length + 10, *(mark + 3 for mark in own)])
    return int(length if schedule.whole else min(length, schedule.steps[-1] + 1))


def _factor(sides: Sides, rates: _Rates) -> float:
    """Another base rate is the optimizer's mistake, or the equivalent of a factor on the loss."""
    peak = int(rates.reference.argmax())
    port, reference, base = rates.port[peak], rates.reference[peak], rates.pair.port.stub.group.get("initial_lr")
    if port <= 0 or reference <= 0 or (base is not None and math.isclose(base, reference, rel_tol=1e-3)):
        return 1.0
    starts_highest = peak == 0 and port >= rates.port.max() * 0.999
    return (
        float(port / reference)
        if starts_highest or agreement(rates.reference * port / reference, rates.port).all()
        else 1.0
    )


def _the_rest(sides: Sides, pairs: list[GroupPair], walked: Walk, last: int) -> Iterator[Finding]:
    """The rates agree as far as both are known. What of the others?"""
    owed, total = sides.owe(SUBJECT), sides.comparison.settings.train.total_steps
    reached = min(map(len, walked.rates.values()), default=last)
    ends = [_end(pair.reference.schedule) for pair in pairs]
    end = total or (None if None in ends else max(ends))  # type: ignore[type-var]
    if any(isinstance(each, lr_scheduler.ReduceLROnPlateau) for each in each_of(sides.comparison.port.scheduler)):
        sides.skip("ReduceLROnPlateau", "It goes by a validation metric, which no step has. Compare the two scripts.")
    if walked.raised is not None:
        problem = f"{type(walked.raised).__name__}: {walked.raised}"
        is_schedule = is_from_scheduler(walked.raised) or bool(walked.set_at)
        if is_schedule and end and reached >= end - 1:
            return  # OneCycleLR refuses to go past the end of the run
        if not is_schedule:
            owed.leave(f"The port's step raises after {reached:,} updates, so later rates are unknown. {problem}")
            return
        owed.compare(reached, last)
        message = f"The port's schedule fails after {reached:,} updates, with {problem}"
        fix = "Let the schedule give a number at every step of the run."
        yield _with_scheduler(
            sides,
            pairs[0],
            sides.finding("schedule", pairs[0].weights, message, fix, where=_raised_at(sides, pairs[0], walked)),
        ).explaining(owed)
    elif reached < min(end or 0, last):
        owed.leave(
            f"The port's step reached only update {reached:,} in {MOST_SECONDS:.0f} s. Lower [train] total_steps."
        )
    elif not total and (end is None or end > last or reached < last):
        known = min(reached, last, *(pair.reference.schedule.steps[-1] + 1 for pair in pairs))
        sides.skip(f"learning rates after step {known:,}", "Set [train] total_steps to go further.")


def _raised_at(sides: Sides, pair: GroupPair, walked: Walk) -> tuple[Place, ...]:
    """The user's lines in the traceback; then the end of the schedule's function, which may have returned nothing."""
    frames = traceback.extract_tb(walked.raised.__traceback__ if walked.raised else None)
    places = [Place(each.filename, each.lineno or 1) for each in frames[::-1] if owner(each.filename) == "user"]
    functions = [
        f for each in _schedulers(sides, pair) for f in getattr(each, "lr_lambdas", ()) if hasattr(f, "__code__")
    ]
    ends = [Place(f.__code__.co_filename, max(line or 0 for _, _, line in f.__code__.co_lines())) for f in functions]
    return (*places[:1], *ends, *_made_at(sides, pair), *places[1:])


def _show(outcome: Outcome, rates: _Rates, last: int) -> None:
    shown = rates.steps < last
    table = {
        "steps": rates.steps[shown].tolist(),
        "reference": rates.reference[shown].tolist(),
        "port": rates.port[shown].tolist(),
    }
    if table not in outcome.rates.values():
        outcome.rates[some_of(rates.pair.weights, 1)] = table


def _schedulers(sides: Sides, pair: GroupPair) -> list[Any]:
    own = each_of(sides.comparison.port.scheduler)
    return [each for each in own if getattr(each, "optimizer", None) is pair.port.stub.optimizer]


def _ticks_in_source(sides: Sides) -> list[Place]:
    """A scheduler that is stepped once in an epoch was not seen to be, and timm's is none of PyTorch's."""
    functions = sides.comparison.port.functions
    calls = calls_of(functions.place("step").file, ("step", "step_update")) if sides.port.own_step else []
    return [at for at in calls if "sched" in read(at.file).code(syntax(at))][:1]  # type: ignore[arg-type]


def _made_at(sides: Sides, pair: GroupPair) -> list[Place]:
    made = sides.comparison.build_log.schedulers.get(pair.port.stub.optimizer, [])
    own = [place for places in made for place in [each for each in places if not each.library][:1]]
    build = sides.comparison.port.functions.place("build")
    return list(dict.fromkeys(own)) or calls_of(build.file, (type(each).__name__ for each in _schedulers(sides, pair)))


def _finding(sides: Sides, rates: _Rates, walked: Walk) -> Finding:
    pair, steps, reference, port = rates.pair, rates.steps, rates.reference, rates.port
    schedule, same = pair.reference.schedule, agreement(reference, port)
    first, worst = int(np.argmin(same)), int(np.argmax(np.abs(port - reference) * ~same))
    said = "; ".join(
        f"at step {steps[at]:,} it is {port[at]:.4g}, not {reference[at]:.4g}" for at in sorted({first, worst})
    )
    levels = [
        level / scale
        for level in (reference[0], reference.max(), schedule.rates[-1])
        for scale in (1, reference.max() or 1)
    ]
    is_known = one_of([*schedule.marks, *(mark + 1 for mark in schedule.marks), *levels, 0.5, 1, 2])
    calls = list(dict.fromkeys(walked.set_at)) or _made_at(sides, pair)
    suspects = wrong_numbers(calls, lambda value: bool(value) and not is_known(value))
    ticks = sides.watch.ticks[:1] or _ticks_in_source(sides)
    where = (*suspects[:2], *calls, *ticks, *sides.optimizer_lines(pair.port.stub.optimizer))
    slight = _slight_difference(sides, rates, same)
    finding = sides.finding(
        "framework" if slight else "schedule", pair.weights,
        f"{slight or 'The learning rate of the port leaves that of the reference'}: {said}.",
        f"Write the reference's schedule as a LambdaLR: {_table(schedule)}.", "warning" if slight else "error",
        where=where, error=float(abs(port[worst] - reference[worst]) / (reference.max() or 1)),
    )  # fmt: skip
    if not slight and not walked.set_at and (stepped := _stepping(sides, rates, finding, said)):
        return stepped
    # A number of the reference's that the port's code lacks is the likeliest one for a number that only the port has.
    has = one_of(syntax(at).value for at in wrong_numbers(calls, bool))  # type: ignore[union-attr]
    for mark in [each for each in schedule.marks if each and not has(each)][:2] * bool(suspects and not slight):
        finding = finding.proposing(Replace(suspects[0], f"{mark:.7g}" if mark < 1e7 else str(int(mark))))
    return _with_scheduler(sides, pair, finding, by_hand=walked.set_at[:1])


def _with_scheduler(sides: Sides, pair: GroupPair, finding: Finding, by_hand: Sequence[Place] = ()) -> Finding:
    schedule, made = pair.reference.schedule, _made_at(sides, pair)
    match = matching_scheduler(schedule) if max(schedule.rates) else None
    if match is None:
        return finding
    call = f"torch.optim.lr_scheduler.LambdaLR(optimizer, {match.factor})"
    fix = f"Give the optimizer lr={match.rate}, and after each update step `{call}`."
    fix = fix if schedule.changes else f"Use lr={match.rate} and no scheduler."
    finding = replace(finding, fix=fix, error_after_fix=match.error)
    if by_hand or not made:
        return finding
    return finding.proposing(Replace(made[-1], call.replace("(optimizer,", "($0,")))


def _slight_difference(sides: Sides, rates: _Rates, same: np.ndarray) -> str:
    """The two ways in which a schedule with the reference's own numbers differs by PyTorch's conventions."""
    steps, reference, off = rates.steps, rates.reference, np.flatnonzero(~same)
    if not off.size:
        return ""
    one_step_early = (
        off[-1] + 1 < len(steps)
        and steps[off[0]] >= EVERY_STEP_UP_TO
        and bool((steps[off + 1] == steps[off] + 1).all() and same[off + 1].all() and same[off - 1].all())
        and bool(agreement(reference[off + 1], rates.port[off]).all())
    )
    if one_step_early:
        return "The port's rate drops at each boundary, and the reference's one step after it"
    parts = [part for each in _schedulers(sides, rates.pair) for part in getattr(each, "_schedulers", [each])]
    settled, is_open = reference[off[0] - 1 :], not sides.comparison.settings.train.total_steps
    is_cosine = is_open and off[0] and parts and isinstance(parts[-1], lr_scheduler.CosineAnnealingLR)
    if is_cosine and np.ptp(settled) <= 1e-4 * reference.max() < reference.max() - settled[0]:
        return "CosineAnnealingLR rises again after T_max, where the reference's rate stays at its floor"
    return ""


def _stepping(sides: Sides, rates: _Rates, finding: Finding, said: str) -> Finding | None:
    """If the scheduler is right, and only stepped at the wrong times."""
    watch, optimizer = sides.watch, rates.pair.port.stub.optimizer
    schedulers = [each for each in _schedulers(sides, rates.pair) if isinstance(each, lr_scheduler.LRScheduler)]
    if not schedulers or not sides.port.own_step or isinstance(schedulers[0], lr_scheduler.ReduceLROnPlateau):
        return None
    sides.port.restart()
    index = next(
        at
        for at, group in enumerate(optimizer.param_groups)
        if any(sides.port.name_of(p) == rates.pair.weights[0] for p in group["params"])
    )
    steps = [int(step) for step in rates.steps if step <= _OPEN_RUN * 20]
    try:
        regular = np.array(rates_ahead(schedulers, steps))[:, index]
    except (ValueError, TypeError, ArithmeticError):
        return None
    if not agreement(rates.reference[: len(steps)], regular).all():
        return None
    ticks = [each for each in watch.log.scheduler_steps if each.scheduler is schedulers[0]]
    pace = len(ticks) / max(len(watch.log.steps_of(optimizer)), 1)
    does = {0.0: "is never stepped", 1.0: "steps before the optimizer"}.get(pace, f"steps {pace:.2g} times an update")
    finding = replace(
        finding, message=f"The scheduler {does}, so the rate is wrong: {said}.",
        fix="Call scheduler.step() once, after optimizer.step().",
        where=(*watch.ticks[:2], *sides.step_lines()[:1], *finding.where),
    )  # fmt: skip
    for update in watch.updates[-1:]:
        finding = finding.proposing(*map(Remove, watch.ticks[1:]))
        finding = finding.proposing(*(Move(at, update, after=True) for at in watch.ticks[:1]))
        finding = finding.proposing(*[Insert(update, "scheduler.step()", after=True)] * (not ticks))
    return finding


def _table(schedule: Schedule) -> str:
    """A few of the reference's rates, where they change most."""
    changes = np.abs(np.diff(schedule.rates, prepend=np.inf))
    chosen = sorted(np.argsort(-changes)[:5])
    return ", ".join(f"{number(schedule.rates[at])} at step {schedule.steps[at]:,}" for at in chosen)
