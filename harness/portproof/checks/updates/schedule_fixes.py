"""The PyTorch scheduler that gives a table of rates. Each guess is written as source, then built and read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.optim import lr_scheduler

from portproof.checks.updates.clock import read_schedulers
from portproof.checks.updates.sides import number
from portproof.checks.updates.training import Schedule


@dataclass(frozen=True)
class Match:
    text: str
    error: float


def agreement(reference: np.ndarray, port: np.ndarray) -> np.ndarray:
    """Step by step. TensorFlow computes rates in float32, and people round their constants."""
    return np.abs(port - reference) <= 2e-3 * np.abs(reference) + 2e-5 * np.abs(reference).max(initial=0)


def matching_scheduler(schedule: Schedule) -> Match | None:
    steps, rates = np.array(schedule.steps), np.array(schedule.rates)
    peak = float(rates.max())
    if not schedule.changes:
        return Match(f"lr={number(peak)} and no scheduler", 0.0)
    with np.errstate(all="ignore"):
        guesses = list(_guesses(steps, rates / peak, [mark for mark in schedule.marks if mark > 0]))
    for source in guesses:
        if "nan" in source or "inf" in source:
            continue
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=peak)
        try:
            # The source is ours and holds only numbers. Running it tests the very text that the user is given.
            scheduler = eval(source, {**vars(lr_scheduler), "optimizer": optimizer, "math": math})
        except ArithmeticError:
            continue
        got = np.array(read_schedulers([scheduler], schedule.steps)[0]).ravel()
        if len(got) == len(rates) and agreement(rates, got).all():
            return Match(f"lr={number(peak)} and lr_scheduler.{source}", float(np.abs(got - rates).max() / peak))
    return None


def _guesses(steps: np.ndarray, shares: np.ndarray, marks: list[float]) -> Iterator[str]:
    """`shares` are the rates over their peak."""
    top = int(np.argmax(shares >= 1 - 1e-6))
    warm, first = int(steps[top]), float(shares[0])
    later, tail = steps[top:] - warm, shares[top:]
    drops = np.flatnonzero(np.diff(tail) < 0) + 1
    if not warm and drops.size:
        start, gamma = int(later[drops[0]]), number(tail[drops[0]])
        yield f"StepLR(optimizer, step_size={start}, gamma={gamma})" if start > 1 else _exponential(later, tail)
        if drops.size <= 16:
            yield f"MultiStepLR(optimizer, milestones={later[drops].tolist()}, gamma={gamma})"
    step = f"(step - {warm})" if warm else "step"
    ramp = f"step / {warm}" if not first else f"{number(first)} + {number(1 - first)} * step / {warm}"
    if math.isclose(first * (warm + 1), 1, rel_tol=1e-4):
        ramp = f"(step + 1) / {warm + 1}"
    for decay in _decays(later, tail, drops, marks, step, warm):
        yield f"LambdaLR(optimizer, lambda step: {f'{ramp} if step < {warm} else ' if warm else ''}{decay})"


def _midway(later: np.ndarray, tail: np.ndarray) -> tuple[int, float]:
    """A point well inside the decay, where a constant is best read."""
    at = 1 + int(np.argmin(np.abs(tail[1:] - (1 + tail[-1]) / 2)))
    return int(later[at]), float(tail[at])


def _exponential(later: np.ndarray, tail: np.ndarray) -> str:
    count, share = _midway(later, tail)
    return f"ExponentialLR(optimizer, gamma={number(share)} ** (1 / {count}))"


def _decays(
    later: np.ndarray, tail: np.ndarray, drops: np.ndarray, marks: list[float], step: str, warm: int
) -> Iterator[str]:
    if not drops.size:
        yield "1.0"
        return
    if drops.size <= 16:
        levels = [float(number(level)) for level in (1.0, *tail[drops])]
        yield f"{levels}[sum(step >= start for start in {(later[drops] + warm).tolist()})]"
    count, share = _midway(later, tail)
    yield f"{number(share)} ** ({step} / {count})"
    yield f"{number(tail[drops[0]])} ** ({step} // {later[drops[0]]})"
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
