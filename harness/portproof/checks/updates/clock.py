"""The rates of a PyTorch optimizer far beyond the steps that were run, from how its schedulers were stepped."""

from __future__ import annotations

import bisect
import copy
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.optim import Optimizer, lr_scheduler

from portproof.checks.updates.optimizers import with_groups
from portproof.ir.place import Place

Rates = list[float]  # one for each parameter group

_CHECKED_TICKS = 200  # a formula is trusted if it gives what this many real steps of the scheduler give
_MOST_TICKS = 120_000  # about two seconds of a scheduler that has no formula


@dataclass
class Clock:
    """One optimizer's rates as watched. A tick is one step of its scheduler."""

    optimizer: Optimizer
    schedulers: list[Any]  # copies, as built, with a copy of the optimizer
    built: Rates
    base: Rates  # as given to the optimizer, before any scheduler
    seen: list[Rates] = field(default_factory=list)  # at each update
    ticks: list[int] = field(default_factory=list)  # how many updates came before each
    tick_lines: list[Place] = field(default_factory=list)
    hand_lines: list[Place] = field(default_factory=list)  # where the step sets a rate itself
    may_tick_later: bool = False  # the step uses its scheduler, under a condition that has not yet come round
    _tables: dict[tuple[int, ...], tuple[list[Rates], bool]] = field(default_factory=dict)

    @classmethod
    def of(cls, optimizer: Optimizer, schedulers: Sequence[Any]) -> Clock:
        own = [scheduler for scheduler in schedulers if getattr(scheduler, "optimizer", None) is optimizer]
        base = [float(group.get("initial_lr", group.get("lr")) or 0.0) for group in optimizer.param_groups]
        return cls(optimizer, _detached(own), rates_of(optimizer), base)

    def ticks_before(self, update: int) -> int:
        """Counted where it was watched; beyond that, at the pace of the last two rounds of ticks."""
        rounds = sorted(set(self.ticks))
        if len(rounds) < 2 or update <= rounds[-1]:
            return bisect.bisect_right(self.ticks, update)
        period = rounds[-1] - rounds[-2]
        return len(self.ticks) + (update - rounds[-1]) // period * self.ticks.count(rounds[-2] if rounds[-2] else 1)

    def rates(self, steps: Sequence[int]) -> tuple[list[Rates], bool]:
        """For as many of `steps` as can be known; and whether the schedule has no more to tell."""
        key = tuple(steps)
        if key not in self._tables:  # every parameter group asks, and each reading covers them all
            self._tables[key] = self._read(steps)
        return self._tables[key]

    def _read(self, steps: Sequence[int]) -> tuple[list[Rates], bool]:
        watched = [self.seen[step] for step in steps if step < len(self.seen)]
        if self.hand_lines or self.may_tick_later:
            return watched, False
        if not self.ticks:
            return [self.seen[-1] if self.seen else self.built] * len(steps), True
        rates, whole = read_schedulers(self.schedulers, [self.ticks_before(step) for step in steps])
        if len(rates) < len(watched) or not np.allclose(rates[: len(watched)], watched, rtol=1e-6, atol=0):
            return watched, False
        return rates, whole


def rates_of(optimizer: Optimizer) -> Rates:
    return [float(group.get("lr") or 0.0) for group in optimizer.param_groups]


def _detached(schedulers: list[Any]) -> list[Any]:
    """Copies that can be stepped without touching the real optimizer."""
    if not schedulers:
        return []
    optimizer = schedulers[0].optimizer
    groups = [{**copy.deepcopy({**group, "params": []}), "params": group["params"]} for group in optimizer.param_groups]
    return copy.deepcopy(schedulers, {id(optimizer): with_groups(optimizer, groups)})


def read_schedulers(schedulers: list[Any], ticks: Sequence[int]) -> tuple[list[Rates], bool]:
    """The rates after each number of ticks, in rising order; and False if it was too far to walk."""
    if not schedulers:
        return [], False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if len(schedulers) == 1:
            near = range(_CHECKED_TICKS)
            walked, jumped = _walk(schedulers, near), _jump(schedulers[0], near)
            if len(jumped) >= len(walked) and np.allclose(walked, jumped[: len(walked)], rtol=1e-6, atol=1e-20):
                far = _jump(schedulers[0], ticks)
                if np.isfinite(far).all():
                    return far, True
        reachable = [tick for tick in ticks if tick <= _MOST_TICKS]
        rates = _walk(schedulers, reachable)
    return rates, len(rates) < len(reachable) or len(rates) == len(ticks)


def _until_it_ends(read: Callable[[int], Sequence[Any]], ticks: Sequence[int]) -> list[Rates]:
    """A schedule such as OneCycleLR refuses to go on past its end."""
    rates = []
    for tick in ticks:
        try:
            rates.append([float(rate) for rate in read(tick)])
        except (ValueError, ArithmeticError, IndexError, TypeError):
            break
    return rates


def _walk(schedulers: list[Any], ticks: Sequence[int]) -> list[Rates]:
    copies, taken = _detached(schedulers), 0

    def read(tick: int) -> Rates:
        nonlocal taken
        while taken < tick:
            taken += 1
            for scheduler in copies:
                scheduler.step()
        return rates_of(copies[0].optimizer)

    return _until_it_ends(read, ticks)


def _jump(scheduler: Any, ticks: Sequence[int]) -> list[Rates]:
    other = _detached([scheduler])[0]
    first = getattr(other, "last_epoch", 0)
    return _until_it_ends(lambda tick: _formula(other, first + tick), ticks)


def _formula(scheduler: Any, tick: int) -> Sequence[Any]:
    """NaN where a scheduler only knows how to get from one rate to the next."""
    kind = type(scheduler)
    if kind is lr_scheduler.SequentialLR:
        index = bisect.bisect_right(scheduler._milestones, tick)
        return _formula(scheduler._schedulers[index], tick - (scheduler._milestones[index - 1] if index else 0))
    if kind is lr_scheduler.ChainedScheduler:
        bases = np.array(scheduler._schedulers[0].base_lrs, dtype=float)
        return bases * np.prod([np.array(_formula(part, tick)) / bases for part in scheduler._schedulers], axis=0)
    if kind is lr_scheduler.CosineAnnealingWarmRestarts:
        scheduler.step(tick)
        return rates_of(scheduler.optimizer)
    if not isinstance(scheduler, lr_scheduler.LRScheduler) or kind.step is not lr_scheduler.LRScheduler.step:
        return [math.nan] * len(scheduler.optimizer.param_groups)
    scheduler.last_epoch, scheduler._step_count = tick, tick + 1
    if "_get_closed_form_lr" in vars(kind):
        return scheduler._get_closed_form_lr()  # type: ignore[attr-defined]
    for group in scheduler.optimizer.param_groups:
        group["lr"] = math.nan
    return scheduler.get_lr()


def numbers_in(schedulers: Sequence[Any]) -> list[float]:
    """The steps at which a schedule turns are among these."""
    numbers = []
    for scheduler in schedulers:
        numbers += numbers_in(getattr(scheduler, "_schedulers", ()))
        for item in vars(scheduler).values():
            items = item if isinstance(item, list | tuple | dict) else [item]
            numbers += [float(number) for number in items if isinstance(number, int | float)]
    return numbers
