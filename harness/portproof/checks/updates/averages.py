"""Moving averages and target networks: whatever a step moves towards the weights."""

from __future__ import annotations

import ast
import itertools
from dataclasses import dataclass

import numpy as np

from portproof.checks.updates.lines import (
    calls_of,
    defining_lines,
    one_of,
    periodic_lines,
    setting_lines,
    wrong_numbers,
)
from portproof.checks.updates.sides import Sides, number
from portproof.ir.place import Place
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof.source.edits import Insert, Replace
from portproof.source.reading import argument, read, syntax
from portproof_shared import experiments

SUBJECT = "moving averages"
_LIMIT = 0.05  # of the share: a count that is off by one moves a decay that warms up by about this much
_MAKERS = ("AveragedModel", "get_ema_multi_avg_fn", "get_ema_avg_fn", "ModelEma", "ModelEmaV2", "ModelEmaV3", "EMA")


@dataclass(frozen=True)
class _Difference:
    count: int
    names: list[str]
    port: float  # the decay at each update
    reference: float


def check(sides: Sides) -> list[Finding]:
    """An average that only the port keeps is no fault, unless it is one of the model's paired weights."""
    measured, owed = sides.reference.measured, sides.owe(SUBJECT)
    assert measured is not None
    different = []
    for count, theirs in measured.averages:
        if count > 1 and count > experiments.last_count(sides.port):
            sides.skip(f"averages from update {count:,}", "The port's step does not run that far.")
            break
        ours, pairs = experiments.averaged(sides.port, count, measured.window), {}
        for name in (each for each in sides.port.learning if each in sides.samples.positions):
            own = ours.get(name, {})
            wanted = [share for other in sides.pairs[name][:1] for share in theirs.get(other, {}).values()]
            is_kept = any(sides.pairs[name][0] in each for _, each in measured.averages)
            for share in wanted if sides.port.start[name].size > 1 else ():
                pairs[name] = min(own.values() or [0.0], key=lambda each: abs(each - share)), share
            if not wanted and (held := [share for path, share in own.items() if is_kept or path in sides.pairs]):
                pairs[name] = held[0], 0.0
        errors = {name: abs(port - reference) / max(port, reference) for name, (port, reference) in pairs.items()}
        if not owed.hold(max(errors.values(), default=0.0), _LIMIT):
            names = [name for name, error in errors.items() if error > _LIMIT]
            decays = (max(1 - share, 0.0) ** (1 / measured.window) for share in pairs[names[0]])
            different.append(_Difference(count, names, *decays))
    return [_finding(sides, different).explaining(owed)] if different else []


def _words(decay: float, names: str) -> str:
    if decay == 1:
        return f"leaves its average of {names} as it is"
    return f"averages {names} with a decay of {_typed(decay)}" if decay > 0.1 else f"copies {names}"


def _typed(decay: float) -> str:
    return number(1 - float(f"{1 - decay:.2g}"))


def _course(sides: Sides) -> dict[int, float]:
    """The reference's decay, by the count at which it was measured."""
    measured = sides.reference.measured
    assert measured is not None
    shares = {
        count: [share for each in by_name.values() for share in each.values()] for count, by_name in measured.averages
    }
    return {count: max(1 - max(each, default=0.0), 0.0) ** (1 / measured.window) for count, each in shares.items()}


def _of_period(sides: Sides, seen: _Difference, message: str, course: dict[int, float]) -> Finding:
    """A target network that is copied now and then."""
    assert sides.reference.measured is not None
    periods = [count + sides.reference.measured.window // 2 for count, decay in course.items() if decay <= 0.1][:1]
    tests = periodic_lines(sides.comparison.port.functions.place("step" if sides.port.own_step else "build"))
    numbers = wrong_numbers(tests, lambda value: value > 1 and value not in periods)
    fix = f"Copy the weights once in {periods[0]:,} updates." if periods else "Average them as the reference does."
    where, error = (*numbers[:2], *tests, *sides.watch.others, *sides.step_lines()), sides.owe(SUBJECT).entry.error
    finding = sides.finding("averaging", seen.names, message, fix, where=where, error=error)
    for at, period in itertools.product(numbers[:2], periods):
        finding = finding.proposing(Replace(at, str(period)))
    return finding


def _of_warm_up(sides: Sides, early: _Difference, final: float, calls: list[Place]) -> Finding:
    """The decays agree in the end."""
    message = (
        f"The reference's decay for {some_of(early.names)} warms up to {_typed(final)}. Around update "
        f"{early.count + 2:,} it is {_typed(early.reference)}, and the port's is {_typed(early.port)}."
    )
    fix = f"Warm it up too. At update n, TensorFlow's `num_updates` gives min({_typed(final)}, (1 + n) / (10 + n))."
    where = (*(line for call in calls[:1] for line in defining_lines(call)[:1]), *calls, *sides.step_lines())
    return sides.finding("averaging", early.names, message, fix, where=where, error=sides.owe(SUBJECT).entry.error)


def _finding(sides: Sides, different: list[_Difference]) -> Finding:
    # A decay that warms up is best read late.
    seen = different[-1] if 0.1 < different[-1].reference < 1 else different[0]
    watch, build = sides.watch, sides.comparison.port.functions.place("build")
    made = calls_of(build.file, _MAKERS)
    calls = list(dict.fromkeys([*watch.others, *(at for name in watch.weights for at in watch.weights[name]), *made]))
    when = "" if len(different) == len(sides.reference.measured.averages) else f"Around update {seen.count + 2:,}, "  # type: ignore[union-attr]
    has = "keeps no average, or never updates it" if seen.port == 1 and not when else _words(seen.port, "them")
    reference = _words(seen.reference, some_of(seen.names))
    message = f"{when or 'At each update, '}the reference {reference}; the port {has}."
    fix = "Update the average when the reference does, and by as much."
    course = _course(sides)
    if min(seen.port, seen.reference) <= 0.1 and when:
        return _of_period(sides, seen, message, course)
    final = max(course.values())
    if final < 1 and different[-1].count < max(course) and different[0].reference < 1 - 2 * (1 - final):
        return _of_warm_up(sides, different[0], final, [*calls[:1], *made[::-1]])
    if 0.1 < seen.reference < 1 and seen.port < 1:
        fix = f"Keep {_typed(seen.reference)} of the average at each update, and take the rest from the weights."
    elif 0.1 < seen.reference < 1:
        fix = (
            f"Make AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn({_typed(seen.reference)})), from "
            "torch.optim.swa_utils, and call its update_parameters(model) after each update."
        )
    is_wrong = (
        one_of([seen.port, 1 - seen.port] * (seen.port < 1), 0.05) if seen.port > 0.1 else lambda value: value > 0
    )
    where = (*setting_lines([*made[::-1], *calls], (), is_wrong), *sides.step_lines())
    finding = sides.finding("averaging", seen.names, message, fix, where=where, error=sides.owe(SUBJECT).entry.error)
    for call in made[::-1] if seen.port < 1 else ():
        if isinstance(decay := argument(syntax(call), "decay", 0), ast.Constant | ast.BinOp):
            finding = finding.proposing(Replace(read(call.file).place(decay), _typed(seen.reference)))
    for at in wrong_numbers(calls, lambda value: 0 < value < 1 and is_wrong(value))[:1]:
        is_decay = syntax(at).value > 0.5  # type: ignore[union-attr]
        for value in np.array([seen.reference, 1 - seen.reference])[:: 1 if is_decay else -1]:
            finding = finding.proposing(Replace(at, _typed(value) if value > 0.5 else f"{value:.2g}"))
    for call in made[:1] if seen.port == 1 else ():
        file = read(call.file)
        if isinstance(made_by := file.statement(syntax(call)), ast.Assign):  # type: ignore[arg-type]
            update = f"{file.code(made_by.targets[0])}.update_parameters(model)"
            finding = finding.proposing(*(Insert(at, update, after=True) for at in watch.updates[-1:]))
    return finding
