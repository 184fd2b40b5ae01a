"""Mistakes in the order of a training loop's calls, and parameters that no optimizer holds."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.optim import Optimizer

from portproof.ir.place import Place
from portproof.observe.events.build import BuildLog, Moment
from portproof.observe.events.lines import argument_lines, first_unshared
from portproof.observe.events.steps import BackwardPass, StepLog
from portproof.report.finding import Finding
from portproof.report.text import counted
from portproof.source import reading
from portproof.source.edits import Insert, Move


def order_findings(log: StepLog, names: Mapping[int, str], check: str) -> list[Finding]:
    """`names` gives each parameter's name by its `id`."""
    found = (
        _never_cleared(log, names, check),
        _cleared_too_soon(log, names, check) or _passes_discarded(log, check),
        _clipped_in_vain(log, check),
        _scheduler_first(log, check),
    )
    return [finding for finding in found if finding]


def _named(keys: Iterable[int], names: Mapping[int, str]) -> tuple[str, ...]:
    wanted = set(keys)
    return tuple(name for key, name in names.items() if key in wanted)


def _never_cleared(log: StepLog, names: Mapping[int, str], check: str) -> Finding | None:
    steps = [step for step in log.steps if step.carried]
    if not steps:
        return None
    port = _named((key for step in steps for key in step.carried), names)
    old = next(iter(steps[0].carried.values()))
    new = [event for event in log.backwards if event.steps_before <= log.steps.index(steps[0])][-1]
    finding = Finding(
        "zero-grad",
        "error",
        check,
        f"Gradients from before one optimizer step reach the next, in {len(steps)} of {len(log.steps)} steps.",
        fix="Call optimizer.zero_grad() before the backward pass that each step should take.",
        confirmed=True,
        port=port,
        where=tuple(dict.fromkeys((*new.places[:1], *steps[0].places[:1], *old.places[:1], *new.places[1:]))),
        port_does="adds each new gradient to an old one",
    )
    for step, backward in zip(_own(steps[0].places), _own(new.places), strict=False):
        if isinstance(call := reading.syntax(step), ast.Call) and isinstance(call.func, ast.Attribute):
            is_scaler = call.args and "closure" not in ast.unparse(call.args[0])
            clear = f"{ast.unparse(call.args[0] if is_scaler else call.func.value)}.zero_grad()"
            finding = finding.proposing(Insert(backward, clear)).proposing(Insert(step, clear, after=True))
    return finding


def _own(places: Sequence[Place]) -> list[Place]:
    return [place for place in places if not place.library][:1]


def _moved(finding: Finding, call: Sequence[Place], to: Sequence[Place], after: bool) -> Finding:
    return finding.proposing(*(Move(at, there, after) for at, there in zip(_own(call), _own(to), strict=False)))


def _cleared_too_soon(log: StepLog, names: Mapping[int, str], check: str) -> Finding | None:
    # One optimizer may serve two losses in turn, so only a step that is left with nothing counts.
    steps = [step for step in log.steps if step.wiped and not step.with_gradient]
    if not steps or 2 * len(steps) < len(log.steps_of(steps[0].optimizer)):
        return None
    event = next(iter(steps[0].wiped.values()))
    finding = Finding(
        "zero-grad",
        "error",
        check,
        "The gradients are cleared between backward() and optimizer.step(), so the step has none.",
        fix="Keep the order zero_grad(), backward(), step().",
        confirmed=True,
        port=_named(steps[0].wiped, names),
        where=(*event.cleared_at[:1], *steps[0].places[:1], *event.places),
    )
    return _moved(_moved(finding, event.cleared_at, event.places, False), event.cleared_at, steps[0].places, True)


def _passes_discarded(log: StepLog, check: str) -> Finding | None:
    """Accumulation that clears before every batch. A pass made on another line, as for an attack, is its own affair."""
    stepped_lines = {event.places for event in log.backwards if event.used}
    lost: list[BackwardPass] = [
        event
        for event in log.backwards
        if not event.used and event.cleared_at and event.places in stepped_lines and event.steps_before < len(log.steps)
    ]
    # A gradient scaler discards passes too, but only now and then.
    before_steps = Counter(event.steps_before for event in lost)
    if len(before_steps) < max(2, 0.75 * len(log.steps)):
        return None
    finding = Finding(
        "zero-grad",
        "error",
        check,
        f"{len(lost)} of {len(log.backwards)} backward passes are cleared before any step takes them.",
        fix="To accumulate gradients, call zero_grad() only after optimizer.step(), not for every batch.",
        confirmed=True,
        where=(*lost[0].cleared_at[:1], *lost[0].places),
    )
    return _moved(finding, lost[0].cleared_at, log.steps[0].places, True)


def _clipped_in_vain(log: StepLog, check: str) -> Finding | None:
    if not log.clips or any(clip.in_time for clip in log.clips) or not any(s.with_gradient for s in log.steps):
        return None
    return Finding(
        "clipping",
        "error",
        check,
        "Gradients are clipped when there are no new ones, so the optimizer takes them unclipped.",
        fix="Clip between backward() and optimizer.step().",
        confirmed=True,
        where=log.clips[0].places,
    )


def _scheduler_first(log: StepLog, check: str) -> Finding | None:
    for scheduler in dict.fromkeys(event.scheduler for event in log.scheduler_steps):
        events = [event for event in log.scheduler_steps if event.scheduler is scheduler]
        steps = log.steps_of(scheduler.optimizer)
        early = [event for event in events if event.steps_before == 0]
        if len(early) != 1 or not steps:
            continue  # several early steps wind a resumed schedule forward
        first_step = log.steps.index(steps[0])
        later = log.backwards[early[0].backwards_before :]
        if early[0].backwards_before and any(event.steps_before <= first_step for event in later):
            continue  # a gradient scaler skipped the first step
        return Finding(
            "schedule",
            "error",
            check,
            "The scheduler steps before the optimizer, so the schedule's first rate is never used.",
            fix="Call scheduler.step() after optimizer.step().",
            confirmed=True,
            where=(*early[0].places[:1], *steps[0].places),
        )
    return None


def not_optimized(
    left_out: Mapping[str, torch.Tensor], optimizers: Sequence[Optimizer], build: BuildLog, check: str
) -> Finding:
    """The finding for parameters, by name, that should learn but are in none of the optimizers' groups."""
    made = [moment for optimizer in optimizers if (moment := build.made(optimizer))]
    first = min(made, key=lambda moment: moment.serial, default=None)
    births = [_birth(build, tensor) for tensor in left_out.values()]
    subject = f"{counted(len(left_out), 'parameter')} that the loss depends on"
    verb = "is" if len(left_out) == 1 else "are"
    if first and all(birth is None or birth.serial > first.serial for birth in births):
        born = next((birth.places for birth in births if birth), ())
        message = f"{subject} {verb} made after the optimizer, and will never learn."
        fix = "Make the optimizer last, once every layer has been added, replaced and materialised."
        where = (*first.places[:1], *first_unshared(born, first.places), *born[:1], *first_unshared(first.places, born))
    else:
        message = f"{subject} {verb} in no optimizer's groups, and will never learn."
        fix = "Add them to a parameter group; or, if they should stay fixed, call requires_grad_(False) on them."
        where = (*(moment.places[0] for moment in made if moment.places), *(births[0].places if births[0] else ()))
        if first and first.places:
            where = (*where[:1], *argument_lines(first.places[0]), *where[1:])
    return Finding("not-optimized", "error", check, message, fix, confirmed=True, port=tuple(left_out), where=where)


def _birth(build: BuildLog, tensor: torch.Tensor) -> Moment | None:
    """When this parameter object came to be: its first write, or the copy or assignment that replaced an older one."""
    history = build.history(tensor)
    replaced = [write for write in history if write.action in ("assignment", "copy.deepcopy")]
    write = replaced[-1] if replaced else history[0] if history else None
    return Moment(write.serial, write.places) if write else None
