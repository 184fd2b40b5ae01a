"""The LambdaLR that gives a table of rates. Each guess is written as source, then built and read."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from portproof.checks.updates.sides import number
from portproof.checks.updates.training import Schedule


@dataclass(frozen=True)
class Match:
    rate: str
    factor: str  # a lambda's source
    error: float


def agreement(reference: np.ndarray, port: np.ndarray) -> np.ndarray:
    """Step by step. TensorFlow computes rates in float32, and people round their constants."""
    return np.abs(port - reference) <= 2e-3 * np.abs(reference) + 2e-5 * np.abs(reference).max(initial=0)


def matching_scheduler(schedule: Schedule) -> Match | None:
    steps, rates = np.array(schedule.steps), np.array(schedule.rates)
    peak = float(rates.max())
    with np.errstate(all="ignore"):
        guesses = list(_guesses(steps, rates / peak, [mark for mark in schedule.marks if mark > 0]))
    for source in guesses:
        try:
            got = np.array(_rates(peak, source, schedule))
        except (ArithmeticError, NameError, TypeError):  # a constant that came out as nan, or a negative root
            continue
        if agreement(rates, got).all():
            return Match(number(peak), source, float(np.abs(got - rates).max() / peak))
    return None


def _rates(peak: float, source: str, schedule: Schedule) -> list[float]:
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=float(number(peak)))
    # The source is ours and holds only numbers. Running it tests the very text that the user is given.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, eval(source, {"math": math}))
    rates = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in schedule.steps:
            scheduler.last_epoch = step - 1
            scheduler.step()
            rates.append(float(scheduler.get_last_lr()[0]))
    return rates


def _guesses(steps: np.ndarray, shares: np.ndarray, marks: list[float]) -> Iterator[str]:
    """`shares` are the rates over their peak."""
    top = int(np.argmax(shares >= 1 - 1e-6))
    warm, first = int(steps[top]), float(shares[0])
    later, tail = steps[top:] - warm, shares[top:]
    drops = np.flatnonzero(np.diff(tail) < 0) + 1
    step = f"(step - {warm})" if warm else "step"
    ramp = f"step / {warm}" if not first else f"{number(first)} + {number(1 - first)} * step / {warm}"
    if math.isclose(first * (warm + 1), 1, rel_tol=1e-4):
        ramp = f"(step + 1) / {warm + 1}"
    for decay in _decays(later, tail, drops, marks, step, warm):
        yield f"lambda step: {ramp} if step < {warm} else {decay}" if warm else f"lambda step: {decay}"


def _midway(later: np.ndarray, tail: np.ndarray) -> tuple[int, float]:
    """A point well inside the decay, where a constant is best read."""
    at = 1 + int(np.argmin(np.abs(tail[1:] - (1 + tail[-1]) / 2)))
    return int(later[at]), float(tail[at])


def _decays(
    later: np.ndarray, tail: np.ndarray, drops: np.ndarray, marks: list[float], step: str, warm: int
) -> Iterator[str]:
    if not drops.size:
        yield "1.0"
        return
    yield f"{number(tail[drops[0]])} ** ({step} // {later[drops[0]]})"
    if drops.size <= 16:
        levels = [float(number(level)) for level in (1.0, *tail[drops])]
        yield f"{levels}[sum(step >= start for start in {(later[drops] + warm).tolist()})]"
    count, share = _midway(later, tail)
    yield from (f"{number(share ** (span / count))} ** ({step} / {span:.0f})" for span in (*marks, count) if span >= 1)
    yield f"1 / (1 + {number((1 / share - 1) / count)} * {step})"
    yield f"({warm} / step) ** 0.5"
    yield f"({warm + 1} / (step + 1)) ** 0.5"
    floor = float(tail[-1]) if tail[-1] > 1e-6 else 0.0
    scaled = f"{number(floor)} + {number(1 - floor)} * " if floor else ""
    ends = {int(mark) - shift for mark in marks if mark >= 2 for shift in (0, warm)} | {int(later[drops[-1]])}
    for end in sorted(end for end in ends if end > count):
        done = f"min({step} / {end}, 1)"
        yield f"{scaled}(1 + math.cos(math.pi * {done})) / 2"
        power = float(f"{np.log((share - floor) / (1 - floor)) / np.log(1 - count / end):.3g}")
        yield f"{scaled}(1 - {done})" + (f" ** {power}" if power != 1 else "")
