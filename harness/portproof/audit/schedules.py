"""A schedule that runs at the wrong pace, or for the wrong optimizer."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from portproof.audit.loops import Loop, enclosing_loops, passes
from portproof.audit.scene import Observer, Scene, Watched
from portproof.ir.place import Place
from portproof.observe.events.steps import Step, parameters_of
from portproof.report.finding import Finding

_LONGEST_WARM_UP = 100  # in epochs; a longer one was counted in steps


class Schedules(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._loops: dict[torch.optim.Optimizer, list[Loop]] = {}

    def before_step(self, step: Step) -> None:
        if self.scene.steps.schedulers and step.optimizer not in self._loops:
            self._loops[step.optimizer] = enclosing_loops()

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        log = self.scene.steps
        members = [member for scheduler in log.schedulers for member in _members(scheduler)[1:]]
        outermost = [scheduler for scheduler in log.schedulers if scheduler not in members]
        for number, scheduler in enumerate(outermost, 1):
            seen = bool(self._stepped_at(scheduler) or self._stepped_by_epoch(scheduler))
            otherwise = "The scheduler took no step within the audited steps. Raise --steps."
            subject = f"the pace of scheduler {number}, a {type(scheduler).__name__}"
            yield Watched("updates", subject, self._findings(scheduler), seen, otherwise)

    def _findings(self, scheduler: Any) -> Iterator[Finding]:
        log = self.scene.steps
        made_at, steps = log.schedulers[scheduler], log.steps_of(scheduler.optimizer)
        events = self._stepped_at(scheduler)
        if not steps and self._is_superseded(scheduler.optimizer):
            message = "This scheduler sets the rate of an optimizer that has been replaced by another."
            yield _finding(message, "Make the scheduler after the optimizer that takes the steps.", made_at)
        elif len(events) >= max(3, len(steps) - 1) and (symptom := _run_out(scheduler, steps)):
            message = f"The scheduler steps after every batch, and {symptom}."
            fix = "Step it once an epoch, or give its lengths in batches."
            yield _finding(message, fix, (*events[0][1][:1], *made_at))
        elif (at := self._stepped_by_epoch(scheduler)) and (
            symptom := _counts_steps(scheduler, self._loops.get(scheduler.optimizer, []))
        ):
            message = f"The scheduler steps once an epoch, but its schedule is counted in batches: {symptom}."
            fix = "Call scheduler.step() after every optimizer.step(), or give its lengths in epochs."
            yield _finding(message, fix, (*at[:1], *steps[0].places[:1], *made_at))

    def _stepped_at(self, scheduler: Any) -> list[tuple[int, tuple[Place, ...]]]:
        events = self.scene.steps.scheduler_steps
        return [(event.steps_before, event.places) for event in events if event.scheduler is scheduler]

    def _stepped_by_epoch(self, scheduler: Any) -> tuple[Place, ...]:
        """Where, if it does. An epoch is often longer than the audit, and then the source tells."""
        events = self._stepped_at(scheduler)
        if events and scheduler.last_epoch > len(events) + 1:  # it is told the step's number
            return ()
        if len(events) > 1:
            is_spaced = all(later[0] - earlier[0] > 1 for earlier, later in itertools.pairwise(events))
            return events[0][1] if is_spaced else ()
        loops = self._loops.get(scheduler.optimizer, [])
        calls = [[place for stepped, place in loop.stepped if stepped is scheduler] for loop in loops]
        return tuple(calls[-1]) if calls and not calls[0] and loops[0].length != 1 else ()

    def _is_superseded(self, optimizer: torch.optim.Optimizer) -> bool:
        log, made = self.scene.steps, self.scene.build.made(optimizer)
        own = {id(parameter) for parameter in parameters_of(optimizer)}
        later = [
            step
            for step in log.steps
            if made and (other := self.scene.build.made(step.optimizer)) and other.serial > made.serial
            if step.optimizer.param_groups is not optimizer.param_groups  # a wrapper shares them
        ]
        return any(own & step.with_gradient for step in later)


def _finding(message: str, fix: str, where: tuple[Place, ...]) -> Finding:
    return Finding("schedule", "error", "updates", message, fix, confirmed=True, where=where)


def _members(scheduler: Any) -> list[Any]:
    return [scheduler, *(each for inner in getattr(scheduler, "_schedulers", ()) for each in _members(inner))]


def _counts_steps(scheduler: Any, loops: list[Loop]) -> str | None:
    """A schedule that merely outlasts the run shows nothing: people cut --epochs for a trial."""
    steps, epochs = passes(loops), passes(loops[1:]) or 1
    members = _members(scheduler)
    names = ("total_steps", "T_max", "total_iters")
    lengths = [length for each in members for name in names if (length := getattr(each, name, None))]
    if steps and steps >= 2 * epochs + 2:
        for length in (*lengths, sum(lengths)):
            if abs(length - steps) <= min(epochs, steps // 4):  # a short last batch may be counted or not
                return f"it lasts {length:,} steps, as the whole run does"
    warm_up = max(_LONGEST_WARM_UP, epochs)
    for each in members:
        rises = isinstance(each, lr_scheduler.LinearLR) and each.start_factor < each.end_factor
        if rises and each.total_iters > warm_up:
            return f"its warm-up lasts {each.total_iters:,} steps"
        for factor in getattr(each, "lr_lambdas", ())[:1]:
            with contextlib.suppress(Exception):  # the user's function may not be defined that far
                if 20 * factor(1) < factor(warm_up) < factor(warm_up + 1):
                    return f"its warm-up is not over after {warm_up:,} steps"
                peak = max(factor(steps * share // 20) for share in range(20)) if steps else 0
                if steps and steps >= 3 * epochs and factor(steps) <= 0.01 * peak < 0.1 * factor(steps * 2 // 3):
                    return f"it reaches zero after {steps:,} steps, as the whole run ends"
    return None


def _run_out(scheduler: lr_scheduler.LRScheduler, steps: list[Step]) -> str | None:
    """What shows that a schedule written in epochs is being stepped in batches."""
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR) and scheduler.last_epoch > scheduler.T_max + 1:
        return f"runs past its T_max of {scheduler.T_max}, where the rate reaches its lowest and rises again"
    rates = [max(step.rates) for step in steps]
    spent = [rate for rate in rates if rate <= 1.001e-3 * rates[0]]
    if rates and rates[0] and len(spent) > 2 and rates[-1] in spent:
        return f"the rate falls from {rates[0]:g} to {rates[-1]:g} within {len(steps)} steps"
    return None
