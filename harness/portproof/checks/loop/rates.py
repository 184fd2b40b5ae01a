"""The two scripts' learning rates: at each step that was watched, and ahead where both can be foreseen."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.optim import Optimizer

from portproof.checks.comparison import Comparison
from portproof.checks.loop import lines
from portproof.frontends.script.history import WATCH_LONGER, Rates, places, same_moment
from portproof.frontends.script.pairing import PhasePair
from portproof.frontends.script.port import ScriptPort
from portproof.ir.place import Place
from portproof.ledger.ledger import Obligation
from portproof.report.finding import Finding
from portproof.source import reading
from portproof.source.edits import Move, Replace, SetArgument
from portproof_shared.scripts.frames import located

_LIMIT = 2e-3
_FEW_LEVELS = 30


@dataclass(frozen=True)
class RatePair:
    pair: PhasePair
    port: Rates
    reference: Rates
    optimizer: Optimizer
    index: int  # among its parameter groups


def group_pairs(comparison: Comparison, port: ScriptPort, pair: PhasePair) -> Iterator[RatePair]:
    groups = [(each, index) for each in port.optimizers_of(pair) for index in range(len(each.param_groups))]
    for ours, (optimizer, index) in zip(pair.port.rates, groups, strict=False):
        partners = {other for name in ours.weights for other in comparison.mapping.pairs.get(name, ())}
        for theirs in pair.reference.rates:
            if len(pair.reference.rates) == 1 or not partners.isdisjoint(theirs.weights):
                yield RatePair(pair, ours, theirs, optimizer, index)


def compare(comparison: Comparison, port: ScriptPort, group: RatePair, owed: Obligation) -> Iterator[Finding]:
    total = comparison.settings.train.total_steps or port.reference.total_steps
    total = total or (len(group.reference.seen) if port.reference.ended else None)
    theirs = _until_the_end({**group.reference.ahead, **dict(enumerate(group.reference.seen))}, total)
    ours = {**group.port.ahead, **dict(enumerate(group.port.seen))}
    phases = (port.reference, group.pair.reference), (port.history, group.pair.port)
    # With epochs of other lengths, a schedule by epochs changes at other steps.
    readings = [
        {step: ours[at] for step in theirs if (at := moment(step)) in ours} for moment in (int, same_moment(*phases))
    ]
    errors = [_errors(each, theirs) for each in readings]
    best = int(errors[1].max() <= _LIMIT < errors[0].max())
    read, steps = readings[best], list(readings[best])
    if owed.hold(float(errors[best].max()), _LIMIT):
        _say_how_far(comparison, port, group, owed, steps[-1], theirs, total)
        return
    wrong = [step for step, error in zip(steps, errors[best], strict=True) if error > _LIMIT]
    said = "; ".join(
        f"at step {step:,} it is {read[step]:.4g}, not {theirs[step]:.4g}"
        for step in sorted({wrong[0], wrong[len(wrong) // 2]})
    )
    made = comparison.build_log.made(group.optimizer)
    made_at = made.places[:1] if made else ()
    fields: dict[str, Any] = {
        "confirmed": True,
        "error": float(errors[best].max()),
        "reference_where": group.pair.reference.step[:1],
    }
    peak = max(steps, key=theirs.__getitem__)
    factor = read[peak] / theirs[peak] if theirs[peak] else 0.0
    if factor and _errors({step: rate / factor for step, rate in read.items()}, theirs).max() <= _LIMIT:
        given = float(group.optimizer.param_groups[group.index].get("initial_lr", read[peak]))
        right, written = f"{given / factor:.5g}", lines.spelling(port.files, given, 1e-6 * given)
        message = f"The port's learning rate is {factor:.4g} times the reference's: {said}."
        finding = Finding(
            "optimizer", "error", "loop", message, f"Use lr={right}.", where=(*made_at, *written[:2]), **fields
        )
        finding = finding.proposing(*(SetArgument(place, "lr", right, 1) for place in made_at))
        for place in written:
            finding = finding.proposing(Replace(place, right))
        yield finding
        return
    events = [each for each in port.watch.log.scheduler_steps if each.scheduler.optimizer is group.optimizer]
    ticks = [at for each in events for at in [at for at in each.places if not at.library][:1]]
    # Lightning steps a scheduler itself, as often as one word tells it to.
    words = [
        item for item in lines.constants(port.files) if item[1] in ("step", "epoch") and "interval" in _line(item[0])
    ]
    told = [at for at, _ in words] or [*ticks[:1], *(block for at in ticks[:1] for block in lines.conditions(at))]
    where = tuple(dict.fromkeys((*told, *_schedule_lines(port, group.optimizer), *ticks, *made_at)))
    if (
        len(set(theirs.values())) < _FEW_LEVELS
        and all(math.isclose(read[step], theirs.get(step + 1, 0), rel_tol=_LIMIT) for step in wrong)
        and not port.reference.epochs
    ):
        message = f"The port's rate drops at each boundary, and the reference's one step after it: {said}."
        yield Finding(
            "framework", "warning", "loop", message, "To match exactly, add 1 to each milestone.", where=where, **fields
        )
        return
    message = f"The port's learning rate leaves the reference's: {said}."
    message += " If training ends before that, set total_steps under [train]." * (
        not total and wrong[0] >= len(group.port.seen)
    )
    fix = "Give the scheduler the reference's numbers, and step it as often as the reference's rate changes."
    finding = Finding("schedule", "error", "loop", message, fix, where=where, **fields)
    for place, word in words:
        finding = finding.proposing(Replace(place, '"epoch"' if word == "step" else '"step"'))
    for tick in ticks[:1]:
        for outside in (1, 0):
            finding = finding.proposing(Move(tick, group.pair.port.step[0], after=True, outside=outside))
    for event in events[1:2]:
        period = max(event.steps_before - events[0].steps_before, 1)
        for place in port.watch.log.schedulers.get(event.scheduler, ())[:1]:
            edits = lines.scheduler_settings(event.scheduler, place, theirs, period, total)
            finding = finding.proposing(*edits) if edits else finding
    yield finding


def _line(place: Place) -> str:
    return reading.read(place.file).lines[place.line - 1].decode()


def _errors(ours: dict[int, float], theirs: dict[int, float]) -> np.ndarray:
    """Relative, but not where a rate has all but vanished."""
    port, reference = np.array(list(ours.values())), np.array([theirs[step] for step in ours])
    return np.abs(port - reference) / np.maximum(reference, max(1e-3 * reference.max(), 1e-30))


def _until_the_end(rates: dict[int, float], total: int | None) -> dict[int, float]:
    """Where the length of the run is unknown, a smooth decay is taken to end where it reaches its floor."""
    steps = sorted(step for step in rates if total is None or step < total)
    values = np.array([rates[step] for step in steps])
    if total is None and len(set(values)) >= _FEW_LEVELS:
        after_peak = np.arange(len(values)) > values.argmax()
        floor = np.flatnonzero(after_peak & (values <= values[after_peak].min(initial=np.inf) + 1e-6 * values.max()))
        steps = steps[: floor[0]] if len(floor) else steps
    return {step: rates[step] for step in steps}


def _say_how_far(
    comparison: Comparison,
    port: ScriptPort,
    group: RatePair,
    owed: Obligation,
    last: int,
    theirs: dict[int, float],
    total: int | None,
) -> None:
    if (total and last >= total - 1) or (last == max(theirs) and group.reference.ahead):
        return
    subject = f"{owed.key[1]}, after step {last:,}"
    is_foreseen = bool(group.reference.ahead) and bool(group.port.ahead)
    changes_later = any(
        not math.isclose(rate, theirs[last], rel_tol=_LIMIT) for step, rate in theirs.items() if step > last
    )
    if changes_later and len(set(group.port.seen)) == 1 and not group.port.ahead:
        comparison.ledger.owe("loop", subject).leave(
            f"The reference's rate changes later, and the port's was not seen to. {WATCH_LONGER}"
        )
    elif not is_foreseen or changes_later:
        side = "port" if group.reference.ahead else "reference"
        comparison.ledger.skip("loop", subject, f"The {side}'s rate can't be foreseen further. {WATCH_LONGER}")


def _schedule_lines(port: ScriptPort, optimizer: Optimizer) -> Iterator[Place]:
    for scheduler, made_at in port.watch.log.schedulers.items():
        if scheduler.optimizer is optimizer:
            for code in (each.__code__ for each in getattr(scheduler, "lr_lambdas", ()) if hasattr(each, "__code__")):
                own = sorted({line for _, _, line in code.co_lines() if line}) if code.co_filename in port.files else []
                yield from (Place(code.co_filename, line) for line in own[len(own) > 1 :][:3])
            yield from made_at[:1]
    for file in map(reading.read, port.files):
        assignments = (node for node in file.parents if isinstance(node, ast.Assign | ast.AugAssign))
        for node in (each for each in assignments if re.search(r"\['lr'\] \S?=", ast.unparse(each))):
            yield Place(file.path, node.lineno)
            names = {each.id for each in ast.walk(node.value) if isinstance(each, ast.Name)}
            stores = (each for each in file.parents if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
            yield from (Place(file.path, each.lineno) for each in stores if each.id in names)
            yield from lines.conditions(Place(file.path, node.lineno))


def plateau_findings(port: ScriptPort) -> Iterator[Finding]:
    ours, theirs = port.history.plateau, port.reference.plateau
    made = [at[0] for each, at in port.watch.log.schedulers.items() if at and hasattr(each, "patience")]
    where = (*made, *port.pairs[0].port.step[:1])
    if theirs is None:
        message, fix = (
            "The port lowers its rate when a metric stalls; the reference does not.",
            "Remove ReduceLROnPlateau.",
        )
        # A reference that sets its rate by hand may be doing the same.
        is_known = all(rates.ahead for phase in port.reference.phases for rates in phase.rates)
        yield Finding("schedule", "error" if is_known else "warning", "loop", message, fix, confirmed=True, where=where)
        return
    ticks, epochs = port.watch.plateau_steps, len(port.history.epochs) or len(port.reference.epochs)
    is_often = len(ticks) > 2 * (epochs + 1) and len(ticks) >= len(port.pairs[0].port.modes) - 1
    is_due = any(len(port.history.order) > 1.5 * end for end in port.reference.epochs[:1])
    if ours is not None and is_due and (not ticks or is_often):
        does = "steps ReduceLROnPlateau after each batch" if ticks else "never steps its ReduceLROnPlateau"
        message, fix = f"The port {does}; the reference does so once an epoch.", "Step it after each validation."
        yield Finding(
            "schedule",
            "error",
            "loop",
            message,
            fix,
            True,
            where=(*places(located(ticks[0] if ticks else ()))[:1], *where),
        )
        return
    # Keras acts once it has waited `patience` epochs, and PyTorch once it has waited more.
    right = {"factor": theirs["factor"], "patience": theirs["patience"] - 1, "min_lr": theirs["min_lr"]}
    if wrong := {key: value for key, value in right.items() if ours is None or not math.isclose(ours[key], value)}:
        settings = ", ".join(f"{key}={value:g}" for key, value in wrong.items())
        is_slight = ours is not None and list(wrong) == ["patience"] and ours["patience"] == theirs["patience"]
        message = f"To lower its rate when a metric stalls, as the reference does, the port needs {settings}."
        message += " PyTorch waits one epoch longer than Keras at the same patience." * ("patience" in wrong)
        finding = Finding("schedule", "error", "loop", message, f"Use ReduceLROnPlateau with {settings}.", True)
        finding = replace(finding, where=where)
        finding = replace(finding, cause="framework", severity="warning") if is_slight else finding
        yield (
            finding.proposing(*(SetArgument(made[0], key, f"{value:g}") for key, value in wrong.items()))
            if made
            else finding
        )
