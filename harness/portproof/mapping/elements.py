"""Index maps: which elements of which weight a tensor holds, found by pushing labels through data movement."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from portproof.ir.node import Graph, Node, ancestry
from portproof.ir.replay import ReplayError, compute
from portproof.ir.vocabulary import VIEWS

# The moves that a view's strides can express.
_STRIDED = VIEWS | {"slice", "select"}


@dataclass(frozen=True)
class Elements:
    """Elements of one leaf, arranged as `positions` is.

    `positions` is either an int8 view, never read, whose strides say it all (large kernels then cost nothing),
    or the flat positions themselves as int64, with -1 where the element is not this leaf's.
    """

    leaf: Node
    positions: torch.Tensor

    @staticmethod
    def whole(leaf: Node) -> Elements:
        return Elements(leaf, torch.empty(leaf.shape, dtype=torch.int8))

    @property
    def is_view(self) -> bool:
        return self.positions.dtype == torch.int8

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.positions.shape)

    @property
    def key(self) -> tuple[str, int, int]:
        """Equal for two uses of the same part of a weight."""
        first = self.positions.storage_offset() if self.is_view else self.positions.reshape(-1)[0]
        return self.leaf.name, int(first), self.positions.numel()

    def equals(self, other: Elements) -> bool:
        if self.leaf is not other.leaf or self.shape != other.shape:
            return False
        if self.is_view and other.is_view:
            return (self.key, self.positions.stride()) == (other.key, other.positions.stride())
        return torch.equal(self.listed(), other.listed())

    def listed(self) -> torch.Tensor:
        return self.view_of(torch.arange(self.leaf.size)) if self.is_view else self.positions

    def view_of(self, flat: torch.Tensor) -> torch.Tensor:
        positions = self.positions
        return flat.as_strided(positions.shape, positions.stride(), flat.storage_offset() + positions.storage_offset())

    def read(self, value: torch.Tensor) -> torch.Tensor:
        flat = value.reshape(-1)
        return self.view_of(flat) if self.is_view else flat[self.positions]

    def write(self, flat: torch.Tensor, values: torch.Tensor) -> None:
        """Add to these elements of a flat tensor of the leaf's size."""
        if self.is_view:
            self.view_of(flat).add_(values)
        else:
            flat[self.positions] += values

    def arranged(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Elements:
        """After any rearrangement that adds no elements of its own."""
        if self.is_view:
            moved = change(self.positions)
            if moved.untyped_storage()._cdata == self.positions.untyped_storage()._cdata:
                return Elements(self.leaf, moved)
        return Elements(self.leaf, change(self.listed()))

    def without_broadcast(self) -> Elements:
        once = tuple(slice(1) if step == 0 else slice(None) for step in self.positions.stride())
        return self.arranged(lambda positions: positions[once])

    def without_repeats(self) -> Elements:
        """As one row, with what broadcasting added left out."""
        return self.without_broadcast().arranged(torch.flatten)


def data_inputs(node: Node) -> list[Node]:
    """The inputs whose elements a move passes on, as against those that say where they go."""
    return [item for item in node.inputs if item.is_float]


def move_labels(node: Node, labels: Mapping[Node, torch.Tensor], other: Callable[[Node], torch.Tensor]) -> torch.Tensor:
    """Run one move on labels. Elements that come from elsewhere, or from padding, get -1."""

    def value(item: Node) -> torch.Tensor:
        if item in labels:
            return labels[item].double() + 1
        return torch.zeros(item.shape, dtype=torch.float64) if item.is_float else other(item)

    plain = node.changed(value=0) if node.op == "constant_pad_nd" else node
    return compute(plain, value, torch.float64).long() - 1


def behind_views(node: Node, inputs: Callable[[Node], Node] = lambda node: node) -> Node:
    """The tensor that `node` merely rearranges, pads or crops."""
    while (current := inputs(node)).kind == "move":
        sources = [item for item in data_inputs(current) if item.kind != "constant"]
        if len(sources) != 1:
            break
        node = sources[0]
    return node


class Carriers:
    """The elements of weights and draws in each static node of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Node, list[Elements]] = {}

    def of(self, node: Node) -> list[Elements]:
        for step in ancestry([node], self._known.__contains__)[0]:
            self._known[step] = self._carried(step)
        return self._known[node]

    def _carried(self, node: Node) -> list[Elements]:
        if node.kind in ("weight", "draw"):
            return [Elements.whole(node)]
        sources = [(item, elements) for item in node.inputs for elements in self._known[item]]
        if node.kind == "move":
            moved = [self._moved(node, item, elements) for item, elements in sources]
            return [elements for elements in moved if elements is not None]
        # An operation that the twin lacks is taken to keep each element in its place. Values confirm that, or don't.
        if node.kind == "elementwise" or (
            node.kind == "opaque" and {item.shape for item in node.inputs} == {node.shape}
        ):
            spread = [elements.arranged(lambda positions: positions.expand(node.shape)) for _, elements in sources]
            # As in a straight-through estimator, w + (round(w) - w).detach(), which still holds each element once.
            return [
                elements for number, elements in enumerate(spread) if not any(map(elements.equals, spread[:number]))
            ]
        return []

    def _moved(self, node: Node, source: Node, elements: Elements) -> Elements | None:
        try:
            if elements.is_view and node.inputs == (source,) and node.op in _STRIDED:
                return elements.arranged(lambda positions: compute(node, lambda _: positions, torch.float32))
            return Elements(elements.leaf, move_labels(node, {source: elements.listed()}, fixed_positions))
        except ReplayError:
            return None


def fixed_positions(node: Node) -> torch.Tensor:
    if node.kind != "constant":
        raise ReplayError("the positions are not fixed")
    value: torch.Tensor = node.value
    return value
