"""The ways in which one unit's weights can be laid over another's, the likeliest first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from portproof.ir.node import Node, ancestry
from portproof.mapping import layout as layouts
from portproof.mapping.correspondence import Labels, Tracer
from portproof.mapping.elements import Elements
from portproof.mapping.layout import Layout
from portproof.mapping.loops import Cell, Gates
from portproof.mapping.mapping import Link, WeightMapping, links_between
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit, feature_axis

Rows = torch.Tensor | slice
Way = Callable[[], list[Link]]  # links are made only for the way that is taken
# Each convention's position of PyTorch's gates: (input, forget, candidate, output) and (reset, update, candidate).
_GATE_ORDERS = {
    ("torch", 4): (0, 1, 2, 3), ("keras", 4): (0, 1, 2, 3), ("tf1", 4): (0, 2, 1, 3),
    ("torch", 3): (0, 1, 2), ("keras", 3): (1, 0, 2), ("tf1", 3): (0, 1, 2),
}  # fmt: skip


def row_count(unit: Unit, rows: Rows) -> int:
    return len(range(unit.kernel[0].shape[0])[rows]) if isinstance(rows, slice) else len(rows)


def kernels_fit(port: Unit, reference: Unit) -> bool:
    """Apart from the number of outputs.

    A dense layer on patches may stand for a convolution, and so may one whose window spans what the other has as
    channels.
    """
    ours, theirs = port.kernel[0].shape[1:], reference.kernel[0].shape[1:]
    if len(ours) == len(theirs) or math.prod(ours) != math.prod(theirs):
        return ours == theirs
    return 1 in (len(ours), len(theirs)) or bool(layouts.permutations(theirs, ours))


def matched_leaves(port: Unit, reference: Unit) -> list[tuple[Node, Node]]:
    """The weights or draws with the same job and the same size."""
    pairs: list[tuple[Node, Node]] = []
    for is_strict in (True, False):
        for ours, role in port.leaves.items():
            for theirs, other in reference.leaves.items():
                agree = role == other if is_strict else "other" in (role, other)
                is_free = all(ours is not left and theirs is not right for left, right in pairs)
                if agree and is_free and ours.size == theirs.size and ours.op == theirs.op:
                    pairs.append((ours, theirs))
    return pairs


@dataclass(frozen=True)
class Linker:
    port: Structure
    reference: Structure
    mapping: WeightMapping
    tracer: Tracer

    def linear(self, port: Unit, rows: Rows, reference: Unit, their_rows: Rows) -> list[Way]:
        def way(order: Rows, patch: Layout | None) -> list[Link]:
            is_dense = patch is None and _is_pointwise(port) and _is_pointwise(reference)
            columns = self._column_order(port, reference, port.kernel[0].shape[1]) if is_dense else None
            note = "into" if columns is not None else "out of" if order is not their_rows else ""
            ours = [elements.arranged(lambda p: p[rows]) for elements in port.kernel]
            theirs = [elements.arranged(lambda p: p[order]) for elements in reference.kernel]
            if columns is not None:
                ours, theirs = _in_column_order(ours, theirs, columns)
            if patch is not None:
                theirs = [elements.arranged(lambda p: _each_row(p, patch, ours[0].shape)) for elements in theirs]
            links = list(links_between(ours, theirs, reordered=note))
            our_bias = [elements.arranged(lambda p: p[rows]) for elements in port.bias]
            links += links_between(our_bias, [elements.arranged(lambda p: p[order]) for elements in reference.bias])
            return links + [Link(Elements.whole(a), _laid(b, a, 0)) for a, b in matched_leaves(port, reference)]

        orders = self._row_orders(port, reference) if their_rows == slice(None) == rows else []
        return [
            lambda order=order, patch=patch: way(order, patch)  # type: ignore[misc]
            for order in orders or [their_rows]
            for patch in _patch_orders(port.kernel[0].shape[1:], reference.kernel[0].shape[1:])
        ]

    def bias(self, port: Unit, reference: Unit) -> list[Link]:
        """For a further use of a kernel with a bias of its own, as where an embedding is also the output layer."""
        is_new = not any(self.mapping.of(elements.leaf) for elements in (*port.bias, *reference.bias))
        is_alike = {elements.shape for elements in port.bias} == {elements.shape for elements in reference.bias}
        return list(links_between(port.bias, reference.bias)) if is_new and is_alike else []

    def _column_order(self, port: Unit, reference: Unit, width: int) -> Layout | torch.Tensor | None:
        """For a layer after a flatten in another order: the reference's column for each of the port's."""
        if port.operand is None or reference.operand is None:
            return None
        labels = self.tracer.labels(port.operand, reference.operand)
        if labels is None:
            return None
        rows = [
            side.movedim(feature_axis(unit, False), -1)
            for side, unit in ((labels.port, port), (labels.reference, reference))
        ]
        if any(each.shape[-1] != width for each in rows):
            return None
        # A cell may read one step where the other side reads them all, so the row is chosen from the fewer.
        label = min(rows, key=torch.Tensor.numel).flatten()[0]
        ours, row = (each[(each == label).any(-1)][:1].flatten() for each in rows)
        if len(row) != len(ours) or torch.equal(row, ours) or not torch.equal(row.sort()[0], ours.sort()[0]):
            return None
        if not self._is_flatten(labels, ours, row, "convolution" in (port.site.kind, reference.site.kind)):
            return None
        columns = torch.empty_like(ours).scatter_(0, ours.argsort(), row.argsort())
        # As a layout, a large kernel needs no index of its own.
        return next(layouts.search(torch.arange(len(ours)).double(), columns.double(), 1e-12), columns)

    def _is_flatten(self, labels: Labels, ours: torch.Tensor, theirs: torch.Tensor, whole_axes: bool) -> bool:
        """Only the order of a flatten may be absorbed; a swapped concatenation or a shuffle is a fault."""
        source = labels.source_of(ours)
        if not torch.equal(source, labels.source_of(theirs)):
            return False
        for number in source[ours != theirs].unique().tolist():
            node, cut = labels.sources[number]
            along_one_axis = int((source == number).sum()) in node.shape[1:]
            if _is_attention(self.port, node) or (along_one_axis and (len(node.shape) > 2 or cut.layout.is_identity)):
                return False
            left, right = ours[source == number], theirs[source == number]
            if whole_axes and not labels.spans_axes(left, number):
                return False
            if next(layouts.search(right.double(), left.double(), 1e-12), None) is None:
                return False
        return True

    def _row_orders(self, port: Unit, reference: Unit) -> list[Rows]:
        """For a dense layer whose result is reshaped into a picture: each order that the two shapes allow."""
        ours, theirs = _picture(self.port, port), _picture(self.reference, reference)
        if ours is None or theirs is None:
            return []
        rows = torch.arange(math.prod(theirs))
        found = layouts.permutations((2, *theirs), (2, *ours))
        orders = [layout.apply(torch.cat([rows, rows]), (2, -1))[0] for layout in found]
        unchanged = reference.pieces[0]
        return [
            unchanged if torch.equal(order, rows) else order for order in orders if len(order.unique()) == len(rows)
        ]

    def leaves(self, port: Unit, reference: Unit) -> list[Way]:
        pairs = matched_leaves(port, reference)
        count = max(len(layouts.likely(theirs.shape, ours.shape)) for ours, theirs in pairs)

        gaps = {ours: _offset(reference, theirs) - _offset(port, ours) for ours, theirs in pairs}

        def way(rank: int, flipped: bool) -> list[Link]:
            links = []
            for ours, theirs in pairs:
                if not self.mapping.of(ours) or ours.kind == "draw":
                    elements = self._traced(port, ours, reference, theirs) if rank == 0 else None
                    laid = elements or _laid(theirs, ours, max(rank - 1, 0), self.tracer)
                    links.append(Link(Elements.whole(ours), laid, *((-1.0, 1.0) if flipped else (1.0, gaps[ours]))))
            return links + self._folded_bias(port, reference, links)

        ranks = range(count + 1) if count > 1 else [0]
        flips = (False, True) if pairs[0][0].op == "uniform" else (False,)
        return [lambda r=rank, f=flipped: way(r, f) for rank in ranks for flipped in flips]  # type: ignore[misc]

    def _traced(self, port: Unit, ours: Node, reference: Unit, theirs: Node) -> Elements | None:
        """Lay a weight or a draw out as the tensor that it is applied to is laid out."""
        if port.operand is None or reference.operand is None or ours.size == 1:
            return None
        if ours.kind == "weight" and ours.size in ours.shape and len(port.operand.shape) > 2:
            return None  # one number a channel
        labels = self.tracer.labels(_data(port, port.operand), _data(reference, reference.operand))
        if labels is None or min(int(labels.port.min()), int(labels.reference.min())) < 0:
            return None
        try:
            left = port.carried.get(ours, Elements.whole(ours)).listed().broadcast_to(labels.port.shape)
            right = reference.carried.get(theirs, Elements.whole(theirs)).listed().broadcast_to(labels.reference.shape)
        except RuntimeError:
            return None
        by_label = torch.full((int(max(labels.port.max(), labels.reference.max())) + 1,), -1)
        by_label[labels.reference] = right
        positions = torch.full((ours.size,), -1)
        positions[left] = by_label[labels.port]
        is_whole = int(positions.min()) >= 0 and len(positions.unique()) == ours.size
        consistent = is_whole and torch.equal(positions[left], by_label[labels.port])
        return Elements(theirs, positions.reshape(ours.shape)) if consistent else None

    def _folded_bias(self, port: Unit, reference: Unit, links: list[Link]) -> list[Link]:
        """A bias that only the reference has, just before a batch norm, goes into the port's running mean."""
        mean = next((link for link in links if port.leaves[link.port.leaf] == "mean"), None)
        for source in self.reference.upstream[reference][:1] if mean else ():
            if mean and len(source.bias) == 1 and self.reference.norm_after(source) is reference:
                bias = source.bias[0]
                if not self.mapping.of(bias.leaf) and bias.positions.numel() == mean.reference.leaf.size:
                    elements = Elements(bias.leaf, bias.listed()[mean.reference.listed()])
                    return [Link(mean.port, elements, -1.0, role="fold")]
        return []

    def cell(self, port: Cell, reference: Cell) -> list[Way]:
        count = len(port.hidden_gates)
        usual = []
        theirs = _GATE_ORDERS.get((reference.convention, count))
        for convention in (port.convention, reference.convention, "torch"):
            if theirs and (ours := _GATE_ORDERS.get((convention, count))):
                usual.append(tuple(theirs[ours.index(gate)] for gate in range(count)))
        orders = dict.fromkeys([*usual, *itertools.islice(itertools.permutations(range(count)), 24)])
        return [lambda order=order: self._gate_links(port, reference, order) for order in orders]  # type: ignore[misc]

    def _gate_links(self, port: Cell, reference: Cell, order: tuple[int, ...]) -> list[Link]:
        def gate_by_gate(ours: Gates, theirs: Gates, offset: float = 0.0, **fields: object) -> Iterator[Link]:
            for gate, source in enumerate(order):
                is_forget = source == _GATE_ORDERS.get((reference.convention, 4), (0, 1))[1]
                yield from links_between(ours[gate], theirs[source], offset=offset * is_forget, **fields)

        inputs = port.input_gates, reference.input_gates
        columns = self._column_order(port, reference, port.input_gates[0][0].shape[1])
        if columns is not None:
            reordered = [_in_column_order(ours, theirs, columns) for ours, theirs in zip(*inputs, strict=True)]
            inputs = [ours for ours, _ in reordered], [theirs for _, theirs in reordered]
        links = [*gate_by_gate(*inputs, reordered="" if columns is None else "into")]
        links += gate_by_gate(port.hidden_gates, reference.hidden_gates)
        if not port.biases or not reference.biases:
            return links
        offset = reference.forget_bias - port.forget_bias
        if len(port.biases) == len(reference.biases):
            for number, (ours, theirs) in enumerate(zip(port.biases, reference.biases, strict=True)):
                links += gate_by_gate(ours, theirs, offset if number == 0 else 0.0)
            return links
        first, *others = sorted(port.biases, key=lambda bias: not self.port.is_trainable(bias[0][0].leaf))
        for number, theirs in enumerate(reference.biases):
            links += gate_by_gate(first, theirs, offset if number == 0 else 0.0)
        for ours in others:
            links += gate_by_gate(ours, reference.biases[0], factor=0.0, role="second")
        return links


def _is_pointwise(unit: Unit) -> bool:
    site = unit.site
    return site.kind == "matmul" or (site.arguments.get("groups") == 1 and len(unit.kernel[0].shape) == 2)


def _is_attention(side: Structure, node: Node) -> bool:
    """A weighted sum of values, whose heads are joined in one right order. An outer product sums over nothing."""
    return node.kind == "matmul" and node not in side.owner and node.inputs[0].shape[-1] > 1


def _offset(unit: Unit, leaf: Node) -> float:
    return next((use.offset for use in unit.uses if use.elements.leaf is leaf), 0.0)


def _data(unit: Unit, operand: Node) -> Node:
    """The tensor that a unit's weights lie over. In TensorFlow's norms the operand is only its statistic."""
    if operand.size == unit.end.size:
        return operand
    read = ancestry([unit.end], lambda node: node.index < unit.site.index)[1]
    return next((node for node in read if node.shape == unit.end.shape), operand)


def _laid(theirs: Node, ours: Node, rank: int, tracer: Tracer | None = None) -> Elements:
    options = layouts.likely(theirs.shape, ours.shape, tracer.hints if tracer and ours.kind == "draw" else ())
    layout = options[min(rank, len(options) - 1)]
    return Elements.whole(theirs).arranged(lambda positions: layout.apply(positions, ours.shape))


def _in_column_order(
    ours: list[Elements], theirs: list[Elements], columns: Layout | torch.Tensor
) -> tuple[list[Elements], list[Elements]]:
    return (
        [elements.arranged(lambda positions: _columns(positions, columns, unchanged=True)) for elements in ours],
        [elements.arranged(lambda positions: _columns(positions, columns)) for elements in theirs],
    )


def _columns(positions: torch.Tensor, columns: Layout | torch.Tensor, unchanged: bool = False) -> torch.Tensor:
    if isinstance(columns, torch.Tensor):
        return positions if unchanged else positions[:, columns]
    if unchanged:
        return positions.unflatten(1, columns.inverse.digits)
    return positions.unflatten(1, columns.digits).permute(0, *(axis + 1 for axis in columns.order))


def _each_row(positions: torch.Tensor, layout: Layout, shape: tuple[int, ...]) -> torch.Tensor:
    return _columns(positions.flatten(1), layout).reshape(shape)


def _patch_orders(ours: tuple[int, ...], theirs: tuple[int, ...]) -> list[Layout | None]:
    if ours == theirs:
        return [None]
    if 1 not in (len(ours), len(theirs)):
        return [*layouts.permutations(theirs, ours)]
    if len(ours) > len(theirs):
        channels_last = (*ours[1:], ours[0])
        return [Layout.of(channels_last, [len(ours) - 1, *range(len(ours) - 1)]), Layout.of(ours)]
    return [Layout.of(theirs), Layout.of(theirs, [*range(1, len(theirs)), 0])]


def _picture(side: Structure, unit: Unit) -> tuple[int, ...] | None:
    """The shape that a dense layer's rows are given on their way to a convolution, or to a picture that is returned."""
    if unit.site.arguments.get("transposed") and unit.kernel[0].shape[0] != unit.site.shape[1]:
        return unit.site.shape[1:]
    node, width, shape = unit.end, unit.kernel[0].shape[0], None
    for _ in range(16):
        readers = side.graph.consumers[node]
        if unit.site.kind != "matmul" or not readers:
            return shape if shape and len(shape) > 2 else None
        node = readers[-1]
        if shape is None and node.op == "reshape" and math.prod(node.shape[1:]) == width not in node.shape:
            shape = node.shape[1:]
        if node.kind in ("convolution", "resize"):
            return shape
        if node.kind == "matmul":
            break
    return None
