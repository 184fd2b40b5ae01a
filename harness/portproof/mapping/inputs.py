"""The layouts in which a port may take its inputs and give its outputs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from portproof.ir.node import Graph, ancestry
from portproof.mapping.alignment import Goal, result_of
from portproof.mapping.layout import Layout, usual_orders

Axes = dict[str, tuple[int, ...]]
MAX_LAYOUTS = 16


def candidate_axes(
    shapes: Mapping[str, Sequence[int]], targets: Collection[str], known: Axes, reference: Graph, is_torch: bool
) -> Iterator[Axes]:
    """Axis orders for a batch, the likeliest first. Those that move the batch axis come last."""
    options = {
        name: [known[name]] if name in known else _orders(name, shape, reference, is_torch, name in targets)
        for name, shape in shapes.items()
    }
    ranks = sorted(
        itertools.islice(itertools.product(*(range(len(each)) for each in options.values())), 4096), key=_simplicity
    )
    combined = [{name: options[name][rank] for name, rank in zip(options, row, strict=True)} for row in ranks]
    yield from sorted(combined, key=lambda axes: moves_batch({n: a for n, a in axes.items() if n not in known}))[
        :MAX_LAYOUTS
    ]


def moves_batch(axes: Axes) -> bool:
    return any(order and order[0] for order in axes.values())


def _simplicity(ranks: tuple[int, ...]) -> tuple[int, int]:
    return max(ranks, default=0), len(set(ranks))


def _orders(
    name: str, shape: Sequence[int], reference: Graph, is_torch: bool, is_target: bool
) -> list[tuple[int, ...]]:
    identity = tuple(range(len(shape)))
    if len(shape) < 3:
        return [identity, (1, 0)] if len(shape) == 2 else [identity]
    orders = usual_orders(len(shape))
    is_picture = len(shape) > 3 or _meets_convolution(name, reference)
    if not is_picture and not is_target:
        # To turn a square input, such as an adjacency matrix, would hide that the port reads it the wrong way round.
        orders = [order for order in orders if order == identity or [shape[axis] for axis in order] != list(shape)]
    return orders if is_picture and not is_torch else list(dict.fromkeys([identity, *orders]))


def _meets_convolution(name: str, graph: Graph) -> bool:
    first = (node for node in graph.live if node.kind == "convolution")
    sources = ancestry(
        (node.inputs[0] for node in first), lambda node: node.kind in ("input", "matmul", "convolution")
    )[1]
    return any(node.kind == "input" and node.name == name for node in sources)


def output_layouts(reference: Sequence[int], port: Sequence[int], axes: Axes) -> list[Layout]:
    """An output may be laid out as an input is, or in another usual order if its shape shows that."""
    if [n for n in reference if n != 1] == [n for n in port if n != 1] and len(reference) != len(port):
        return [Layout.of(reference)]
    fitting = [order for order in (*usual_orders(len(reference)), (1, 0)) if len(order) == len(reference)]
    fitting = [order for order in fitting if [reference[axis] for axis in order] == list(port)]
    if tuple(reference) == tuple(port):
        # A picture made from a vector has no input to follow, and as many channels as rows hide its layout.
        is_new_picture = len(port) > 3 and all(len(order) != len(port) for order in axes.values())
        stated = usual_orders(len(port))[:1] if is_new_picture else axes.values()
        fitting = [order for order in fitting if order in stated or list(order) == sorted(order)]
    return list(dict.fromkeys(Layout.of(reference, order) for order in fitting))


def paired_paths(ours: Mapping[str, Any], theirs: Mapping[str, Any], axes: Axes) -> dict[str, str]:
    """For each of the reference's outputs that has one, the port's: by path, then by shape and order."""
    pairs = {path: path for path in theirs if path in ours}
    for needs_fit in (True, False):
        for path in [path for path in theirs if path not in pairs]:
            free = [other for other in ours if other not in pairs.values()]
            fitting = [other for other in free if output_layouts(theirs[path].shape, ours[other].shape, axes)]
            if options := fitting if needs_fit else free:
                pairs[path] = options[0]
    return pairs


def output_goals(port: Graph, reference: Graph, axes: Axes) -> list[Goal]:
    pairs = [
        (path, port.outputs[other], reference.outputs[path])
        for path, other in paired_paths(port.outputs, reference.outputs, axes).items()
    ]
    return [
        Goal(path, result_of(ours), theirs, partial(output_layouts, theirs.shape, axes=axes))
        for path, ours, theirs in pairs
    ]
