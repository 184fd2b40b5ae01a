"""The weight mapping as a table that people read: where each of the port's tensors comes from, and how."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from portproof.mapping.elements import Elements
from portproof.mapping.mapping import Link, WeightMapping
from portproof.report.text import as_line, shape_text

_TITLES = ("port", "shape", "reference", "shape", "transformation")
_MOST_AXES = 6  # past this, trying every permutation takes too long


@dataclass(frozen=True)
class _Box:
    """The smallest block of a weight that holds some elements."""

    name: str  # with the slices, if it is not the whole weight
    shape: tuple[int, ...]
    coordinates: tuple[np.ndarray, ...]  # of a sample of the elements, from the block's corner


def mapping_table(mapping: WeightMapping, port_shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Markdown, with its columns lined up so that it reads as plain text too."""
    rows = [
        row
        for name, shape in port_shapes.items()
        for row in [*map(_row, mapping.of_port(name))] or [(name, shape_text(shape), "", "", "not from the reference")]
    ]
    cells = [[as_line(cell).replace("|", "\\|").replace("<", "\\<") for cell in row] for row in (_TITLES, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)


def _row(link: Link) -> tuple[str, ...]:
    port, reference = _box(link.port), _box(link.reference)
    if link.role == "computed":
        how = "computed by map_weights()" if link.is_given else "folded in, for inference"
        return port.name, shape_text(port.shape), reference.name, shape_text(reference.shape), how
    steps = [_rearrangement(port, reference) or f"reorder ({link.reordered or 'by an index map'})"]
    if link.factor != 1:
        steps.append(f"times {link.factor:g}")
    if link.offset:
        steps.append(f"plus {link.offset:g}")
    if link.role == "fold":
        steps.append("folded in: a bias before this norm")
    if link.factor == 0:
        steps = ["zero: the port's other bias holds all of it"]
    return port.name, shape_text(port.shape), reference.name, shape_text(reference.shape), ", ".join(steps)


def _box(elements: Elements) -> _Box:
    whole = tuple(elements.leaf.shape) or (1,)
    positions = elements.listed().reshape(-1).numpy()
    low, high = np.unravel_index(positions.min(), whole), np.unravel_index(positions.max(), whole)
    sample = np.unravel_index(positions[np.random.default_rng(0).integers(len(positions), size=256)], whole)
    starts = [min(corner, axis.min()) for corner, axis in zip(low, sample, strict=True)]
    stops = [max(corner, axis.max()) + 1 for corner, axis in zip(high, sample, strict=True)]
    shape = tuple(int(stop - start) for start, stop in zip(starts, stops, strict=True))
    slices = [":" if b - a == size else f"{a}:{b}" for a, b, size in zip(starts, stops, whole, strict=True)]
    name = elements.leaf.name + (f"[{', '.join(slices)}]" if shape != whole else "")
    return _Box(name, shape, tuple(axis - start for axis, start in zip(sample, starts, strict=True)))


def _rearrangement(port: _Box, reference: _Box) -> str | None:
    """As calls on the reference's block, if a permutation of its axes and a reshape are enough."""
    wanted, axes = np.ravel_multi_index(port.coordinates, port.shape), tuple(range(len(reference.shape)))
    fitting = []
    for order in itertools.permutations(axes) if len(axes) <= _MOST_AXES else [axes]:
        shape = tuple(reference.shape[axis] for axis in order)
        if np.array_equal(np.ravel_multi_index([reference.coordinates[axis] for axis in order], shape), wanted):
            steps = [f"permute{order}"] * (order != axes) + ["reshape"] * (shape != port.shape)
            fitting.append((shape != port.shape, ", ".join(steps) or "copy"))
    return min(fitting, key=lambda fit: fit[0])[1] if fitting else None
