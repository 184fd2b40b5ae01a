"""How the elements of a port's tensor lie against those of the reference's."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

SEARCH_BUDGET = 400  # comparisons that one search for an unusual layout may make


@dataclass(frozen=True)
class Layout:
    """The port's tensor is the reference's, reshaped to `digits`, permuted by `order`, and reshaped again."""

    digits: tuple[int, ...]
    order: tuple[int, ...]

    @staticmethod
    def of(shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
        """In its shortest form, so that equal layouts compare equal."""
        runs: list[list[int]] = []
        kept = [axis for axis, length in enumerate(shape) if length != 1]
        for axis in (kept.index(axis) for axis in (range(len(shape)) if order is None else order) if axis in kept):
            if runs and runs[-1][-1] + 1 == axis:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        ranked = sorted(runs)
        digits = tuple(math.prod(shape[kept[axis]] for axis in run) for run in ranked)
        return Layout(digits, tuple(ranked.index(run) for run in runs))

    @property
    def is_identity(self) -> bool:
        return len(self.digits) < 2

    @property
    def inverse(self) -> Layout:
        digits = tuple(self.digits[axis] for axis in self.order)
        return Layout(digits, tuple(self.order.index(axis) for axis in range(len(digits))))

    def apply(self, value: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        if self.is_identity:
            return value.reshape(tuple(shape))
        return value.reshape(self.digits).permute(self.order).reshape(tuple(shape))


def usual_orders(rank: int) -> list[tuple[int, ...]]:
    """The axis orders in which the frameworks' habits differ: channels first, none, channels last, time first."""
    axes = list(range(rank))
    if rank < 3:
        return [tuple(axes)]
    return list(dict.fromkeys(map(tuple, ([0, rank - 1, *axes[1:-1]], axes, [0, *axes[2:], 1], [1, 0, *axes[2:]]))))


@functools.lru_cache(maxsize=4096)
def permutations(reference: tuple[int, ...], port: tuple[int, ...]) -> list[Layout]:
    """Every order of the reference's axes that gives the port's shape, the likeliest first."""
    source, target = [length for length in reference if length != 1], [length for length in port if length != 1]
    found = [Layout.of(reference)] if source == target else []
    if len(reference) == len(port):
        usual = [order for order in usual_orders(len(port)) if [reference[axis] for axis in order] == list(port)]
        found += [Layout.of(reference, order) for order in usual]
    if sorted(source) == sorted(target) and len(source) <= 6:
        orders = itertools.permutations(range(len(source)))
        found += [Layout.of(source, order) for order in orders if [source[axis] for axis in order] == target]
    return list(dict.fromkeys(found))


def likely(reference: Sequence[int], port: Sequence[int], hints: Iterable[Layout] = ()) -> list[Layout]:
    """The layouts worth trying between two shapes of one size; `hints` are those of tensors nearby."""
    size = math.prod(reference)
    by_shape = permutations(tuple(reference), tuple(port))
    fitting = [hint for hint in hints if math.prod(hint.digits) == size]
    agreed = [hint for hint in fitting if hint in by_shape]
    return list(dict.fromkeys([*agreed, *by_shape[:2], *fitting, Layout.of(reference), *by_shape[2:]]))


def search(reference: torch.Tensor, port: torch.Tensor, closeness: float) -> Iterator[Layout]:
    """Layouts read off the values, digit by digit, for tensors whose shapes give no clue."""
    source, target = reference.reshape(-1), port.reshape(-1)
    size = len(source)
    limit = closeness * float(source.abs().max())
    if abs(float(source[0] - target[0])) > limit or abs(float(source[-1] - target[-1])) > limit:
        return  # no layout moves the first element or the last
    divisors = [n for low in range(1, math.isqrt(size) + 1) if size % low == 0 for n in {low, size // low}]
    budget = iter(range(SEARCH_BUDGET))

    def extend(elements: torch.Tensor, digits: list[tuple[int, int]]) -> Iterator[Layout]:
        if len(elements) == size:
            ranked = sorted(digits, reverse=True)
            yield Layout.of([length for _, length in ranked], [ranked.index(digit) for digit in reversed(digits)])
            return
        following = digits[-1][0] * digits[-1][1] if digits else 1
        steps = [step for step in divisors if step < size and abs(float(source[step] - target[len(elements)])) <= limit]
        for step in sorted(steps, key=lambda step: (step != following, step)):
            for length in _primes(size // len(elements)):
                apart = all(step % (low * n) == 0 or low % (step * length) == 0 for low, n in digits)
                if apart and size % (step * length) == 0 and next(budget, None) is not None:
                    wider = (torch.arange(length)[:, None] * step + elements).reshape(-1)
                    if float((source[wider] - target[: len(wider)]).abs().max()) <= limit:
                        yield from extend(wider, [*digits, (step, length)])

    yield from itertools.islice(extend(torch.zeros(1, dtype=torch.long), []), 3)


def _primes(number: int) -> list[int]:
    found, factor = [], 2
    while factor * factor <= number:
        if number % factor == 0:
            found.append(factor)
            while number % factor == 0:
                number //= factor
        factor += 1
    return [*found, number] if number > 1 else found
