"""A PyTorch script's learning rates: as they were seen, and ahead, by stepping copies of its schedulers."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from portproof.frontends.script.history import Rates
from portproof.frontends.script.watch import SETS_A_RATE, ScriptWatch
from portproof.frontends.trace.file import Trace
from portproof.observe.events.rates import rates_ahead
from portproof_shared.scripts.script import mentioned
from portproof_shared.scripts.watch import Phase

_MOST_TICKS = 50_000  # about half a second


def of_phase(watch: ScriptWatch, phase: Phase, names: Mapping[int, str], steps: Sequence[int]) -> Iterator[Rates]:
    for optimizer in dict.fromkeys(update.optimizer for update in phase.updates):
        seen = phase.rates[id(optimizer)]
        ahead = _ahead(watch, optimizer, seen, [step for step in steps if step >= len(seen)])
        for at, group in enumerate(optimizer.param_groups[: len(seen[0])]):
            weights = tuple(names[id(each)] for each in group["params"] if id(each) in names)
            yield Rates(weights, tuple(each[at] for each in seen), {step: each[at] for step, each in ahead.items()})


def horizon(trace: Trace) -> int:
    """A little past the reference's last known change of rate, or as far as it was seen."""
    section, last = trace.section("script"), 0
    for rates in (each for phase in section["phases"] for each in phase["rates"]):
        ahead = [step for (_, before), (step, rate) in itertools.pairwise(rates["ahead"]) if rate != before]
        last = max(last, len(rates["seen"]), *(round(1.2 * step) for step in ahead))
    return min(last, (section["total_steps"] or last + 1) - 1)


def plateau(watch: ScriptWatch) -> dict[str, float] | None:
    for each in watch.log.schedulers:
        if isinstance(each, ReduceLROnPlateau):
            return {"factor": each.factor, "patience": each.patience, "min_lr": each.min_lrs[0]}
    return None


def _ahead(
    watch: ScriptWatch, optimizer: Optimizer, seen: list[list[float]], steps: list[int]
) -> dict[int, list[float]]:
    made = [
        each for each in watch.log.schedulers if each.optimizer is optimizer and not isinstance(each, ReduceLROnPlateau)
    ]
    events = [event for event in watch.log.scheduler_steps if event.scheduler in made]
    if mentioned(SETS_A_RATE):
        return {}
    if not made:
        return dict.fromkeys(steps, seen[0]) if all(each == seen[0] for each in seen) else {}
    schedulers = list(dict.fromkeys(event.scheduler for event in events))
    ticks = [event.steps_before for event in events if event.scheduler is schedulers[0]]
    rounds = sorted(set(ticks))
    # One that is told the epoch keeps no count of its own.
    counts_itself = all(abs(getattr(each, "last_epoch", len(ticks)) - len(ticks)) <= 1 for each in schedulers)
    if len(rounds) < 2 or not counts_itself or len(events) != len(ticks) * len(schedulers):
        return {}
    period, each_time = rounds[-1] - rounds[-2], ticks.count(rounds[-1])
    further = [max(step - rounds[-1], 0) // period * each_time for step in steps]
    # OneCycleLR refuses to go on past its end, and CosineAnnealingLR turns back there.
    ends = [getattr(part, key) for part in made for key in ("total_steps", "T_max") if hasattr(part, key)]
    last = min(
        [
            _MOST_TICKS,
            *(sum(getattr(part, "_milestones", [0])[-1] for part in made) + end - len(ticks) - 1 for end in ends),
        ]
    )
    further = further[: bisect.bisect_right(further, last)]
    try:
        return dict(zip(steps, rates_ahead(schedulers, further), strict=False))
    except Exception:  # the user's own function, past the steps that it was written for
        return {}
