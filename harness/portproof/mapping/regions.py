"""Regions: the operations through which a weight reaches a tensor without passing an activation or another layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from portproof.ir.node import Node, ancestry
from portproof.ir.replay import Replay
from portproof.mapping.elements import Elements
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit, Use

_LINEAR = frozenset({"add", "sub", "rsub", "neg", "mul", "div", "sum", "mean"})
_DEPTH, _ENDS = 6, 24  # how far from a weight a region may end, and how many ends are tried


class Region:
    """The nodes through which the weights of some units reach `end`, with all else held fixed."""

    def __init__(self, side: Structure, end: Node, is_settled: Callable[[Node], bool]) -> None:
        def is_outside(node: Node) -> bool:
            return node in side.graph.static or is_settled(node) or not (_is_linear(side, node) or node in side.uses)

        self.end, self._static = end, side.graph.static
        self.nodes = set(ancestry([end], is_outside, lambda node: node.inputs if _is_linear(side, node) else ())[0])
        self.uses = [use for node in sorted(self.nodes, key=lambda n: n.index) for use in side.uses.get(node, ())]
        self.leaves = list(dict.fromkeys(use.elements.leaf for use in self.uses))
        self.work = sum(node.size for node in (*self.nodes, *self.leaves))

    def value(self, weights: Mapping[Node, torch.Tensor], outside: Callable[[Node], torch.Tensor]) -> torch.Tensor:
        def given(node: Node) -> torch.Tensor | None:
            if node in weights:
                return weights[node]
            return None if node in self.nodes or (node in self._static and not node.is_leaf) else outside(node)

        return Replay(given).value(self.end)


def _is_linear(side: Structure, node: Node) -> bool:
    """In each activation that it reads. A layer with a kernel of its own starts another region."""
    if node.kind == "matmul" or node.kind == "move":
        return not any(use.role == "kernel" for use in side.uses.get(node, ()))
    return node.op in _LINEAR


def ends_of(side: Structure, unit: Unit) -> list[Node]:
    """Where a region that holds this unit may end, the nearest first."""
    depth = dict.fromkeys((use.site for use in unit.uses), 0)
    queue = list(depth)
    for node in queue:
        for reader in side.graph.consumers[node] if depth[node] < _DEPTH and len(queue) < 8 * _ENDS else ():
            if reader not in depth and reader.is_float and _is_linear(side, reader):
                depth[reader] = depth[node] + (reader.kind != "move")
                queue.append(reader)

    def is_last_view(node: Node) -> bool:
        readers = side.graph.consumers[node]
        return not (len(readers) == 1 and readers[0].kind == "move" and readers[0].size == node.size)

    return [node for node in queue if node.kind != "move" or node is unit.end or is_last_view(node)][:_ENDS]


def meet(side: Structure, first: Unit, second: Unit) -> bool:
    return not set(ends_of(side, first)).isdisjoint(ends_of(side, second))


def blocks_of(side: Structure, use: Use) -> list[Elements]:
    """The shapes that a weight takes on its way to this use; in one of them, the other side's is a strided view."""
    leaf = use.elements.leaf
    shapes = (
        elements for node in ancestry([use.node])[0] for elements in side.carriers.of(node) if elements.leaf is leaf
    )
    read = [
        elements
        for elements in map(Elements.without_broadcast, shapes)
        if elements.positions.numel() == len(use.indices)
    ]
    whole = [Elements.whole(leaf)] if len(side.reads_of[leaf]) == 1 or not read else []
    return list({(elements.shape, elements.key): elements for elements in (*whole, *read)}.values())
