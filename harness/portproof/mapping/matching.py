"""Finding the reference's tensor that holds the same values as one of the port's."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from portproof.ir.node import Node
from portproof.ledger.distance import distance
from portproof.mapping import layout as layouts
from portproof.mapping.layout import Layout

# One float32 operation rounds to at most 6e-7; the faintest faults that we know of give 1e-4.
ROUNDING = 1e-5
_HUGE = 300.0  # a root mean square above this may be a mask's fill, which would drown the real values


@dataclass(frozen=True)
class Cut:
    """A port's node holds this node of the reference."""

    reference: Node
    layout: Layout
    shape: tuple[int, ...]  # the port's
    error: float = 0.0

    def apply(self, value: torch.Tensor) -> torch.Tensor:
        return self.layout.apply(value, self.shape)


def magnitude(value: torch.Tensor) -> float:
    """The Euclidean norm. A sum of squares is added pairwise, so it stays accurate for large tensors."""
    result = math.sqrt(float(value.square().sum()))
    return result if 1e-15 < result < math.inf else float(value.double().norm())


def relative_error(port: torch.Tensor, reference: torch.Tensor) -> float:
    """Norm of the difference over norm of the reference. Infinite for other shapes, and for any NaN."""
    if port.shape != reference.shape:
        return math.inf
    if not reference.is_floating_point() or not port.is_floating_point():
        port, reference = port.double(), reference.double()
    difference, size = float(torch.linalg.vector_norm(port - reference)), float(torch.linalg.vector_norm(reference))
    if not size <= _HUGE * math.sqrt(reference.numel()) and not reference.isnan().any():
        return distance(port.detach().numpy(), reference.detach().numpy())
    if not (math.isfinite(difference) and math.isfinite(size)) or size < 1e-15:
        alike = reference.isinf() & (port == reference)
        port, reference = port.double().masked_fill(alike, 0), reference.double().masked_fill(alike, 0)
        difference, size = float((port - reference).norm()), float(reference.norm())
    if not math.isfinite(difference):
        return math.inf
    return difference / size if size else float(difference > 0)


def best_of(port: torch.Tensor, reference: torch.Tensor, allowed: Iterable[Layout]) -> tuple[float, Layout]:
    fitting = allowed if port.numel() == reference.numel() else ()
    errors = [(relative_error(port, layout.apply(reference, port.shape)), layout) for layout in fitting]
    return min(errors, key=lambda pair: pair[0], default=(math.inf, Layout.of(reference.shape)))


def closest(
    port: torch.Tensor, reference: torch.Tensor, hints: Iterable[Layout] = (), tolerance: float = ROUNDING
) -> tuple[float, Layout]:
    """The smallest error over the layouts; the search ends at the first within tolerance."""
    best = (math.inf, Layout.of(reference.shape))
    if port.numel() != reference.numel():
        return best
    for layout in layouts.likely(reference.shape, port.shape, hints):
        error = relative_error(port, layout.apply(reference, port.shape))
        if error <= tolerance:
            return error, layout
        best = min(best, (error, layout), key=lambda pair: pair[0])
    if port.is_floating_point() and _same_size(port, reference, tolerance):
        for layout in layouts.search(reference, port, 10 * tolerance):
            if (error := relative_error(port, layout.apply(reference, port.shape))) <= tolerance:
                return error, layout
    return best


def _same_size(port: torch.Tensor, reference: torch.Tensor, tolerance: float) -> bool:
    size = magnitude(reference)
    return 0 < size < math.inf and abs(magnitude(port) - size) <= 2 * tolerance * size


class Matcher:
    """Looks the port's values up among the reference's, by size and norm first."""

    def __init__(self, nodes: Iterable[Node], value: Callable[[Node], torch.Tensor]) -> None:
        self._value = value
        self._by_size: dict[int, list[Node]] = {}
        self._by_norm: dict[int, list[tuple[float, int, Node]]] = {}
        for node in nodes:
            self._by_size.setdefault(node.size, []).append(node)

    def find(self, value: torch.Tensor, hints: Sequence[Layout] = (), tolerance: float = ROUNDING) -> Cut | None:
        if value.numel() not in self._by_size:
            return None
        norm = magnitude(value)
        if not 0 < norm < math.inf:
            return None
        entries = self._entries(value.numel())
        low = bisect.bisect_left(entries, norm * (1 - 2 * tolerance), key=lambda entry: entry[0])
        high = bisect.bisect_right(entries, norm * (1 + 2 * tolerance), key=lambda entry: entry[0])
        found: list[Cut] = []
        for _, _, node in sorted(entries[low:high], key=lambda entry: entry[1])[:12]:
            reference = self._value(node)
            if node.kind == "move" and found:
                continue
            error, layout = closest(value, reference, hints, tolerance)
            if error <= tolerance and _proves_something(value, layout, reference, norm):
                found.append(Cut(node, layout, tuple(value.shape), error))
        # Of equal tensors the first is the cut point, so that an operation with no effect yet stays under test.
        return min(found, key=lambda cut: max(cut.error, tolerance / 5), default=None)

    def _entries(self, size: int) -> list[tuple[float, int, Node]]:
        if size not in self._by_norm:
            entries = [(magnitude(self._value(node)), node.index, node) for node in self._by_size[size]]
            self._by_norm[size] = sorted((entry for entry in entries if entry[0] < math.inf), key=lambda e: e[:2])
        return self._by_norm[size]


def _proves_something(value: torch.Tensor, layout: Layout, reference: torch.Tensor, norm: float) -> bool:
    if value.numel() == 1:
        return True
    corner = value[(0,) * value.dim()]
    if abs(abs(float(corner)) * math.sqrt(value.numel()) - norm) <= 1e-3 * norm and bool((value == corner).all()):
        return False
    if norm > _HUGE * math.sqrt(value.numel()):
        expected = layout.apply(reference, value.shape)
        return float(((value - expected).abs() > 1e-3 * (expected.abs() + 1)).float().mean()) < 0.02
    return True
