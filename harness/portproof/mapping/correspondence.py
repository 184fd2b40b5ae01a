"""Which element of the reference's tensor each element of the port's stands for, traced back to cut points."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from portproof.ir.node import Graph, Node, ancestry
from portproof.ir.replay import ReplayError
from portproof.mapping import layout as layouts
from portproof.mapping.elements import data_inputs, move_labels
from portproof.mapping.layout import Layout
from portproof.mapping.matching import Cut


@dataclass(frozen=True)
class Labels:
    """Equal labels mark the same element. Each source takes a run of labels of its own."""

    port: torch.Tensor
    reference: torch.Tensor
    sources: tuple[tuple[Node, Cut], ...]

    def source_of(self, labels: torch.Tensor) -> torch.Tensor:
        ends = torch.tensor([cut.reference.size for _, cut in self.sources]).cumsum(0)
        return torch.bucketize(labels.contiguous(), ends, right=True)

    def spans_axes(self, labels: torch.Tensor, source: int) -> bool:
        """Whether these fill some axes of their source, as a flatten does and a patch or a pixel shuffle does not."""
        node, cut = self.sources[source]
        start = sum(earlier.reference.size for _, earlier in self.sources[:source])
        is_held = torch.zeros(cut.reference.size, dtype=torch.bool).index_fill_(0, labels - start, True)
        counts = [len(axis.unique()) for axis in cut.apply(is_held).nonzero(as_tuple=True)]
        return all(count in (1, length) for count, length in zip(counts, node.shape, strict=True))


@dataclass(frozen=True)
class Tracer:
    port: Graph
    reference: Graph
    cuts: Mapping[Node, Cut]
    hints: Sequence[Layout]
    value: Callable[[Node], torch.Tensor]  # of either side's node; for indices

    def labels(self, port: Node, reference: Node) -> Labels | None:
        port_way, sources = _way_back(self.port, port, self.cuts.__contains__)
        known = {node: self.cuts[node] for node in sources if node in self.cuts}
        held = {cut.reference for cut in known.values()}
        reference_way, theirs = _way_back(self.reference, reference, held.__contains__)
        if len(sources) != len(theirs):
            return None
        # Behind a fault nothing matches; the usual layout is the best guess there.
        unknown = [node for node in sources if node not in known]
        for ours, other in zip(unknown, [node for node in theirs if node not in held], strict=False):
            if ours.size == other.size:
                known[ours] = Cut(other, layouts.likely(other.shape, ours.shape, self.hints)[0], ours.shape)
        if {cut.reference for cut in known.values()} != set(theirs):
            return None
        labels: dict[Node, torch.Tensor] = {}
        start = 0
        for ours, cut in known.items():
            labels[cut.reference] = torch.arange(start, start + cut.reference.size).reshape(cut.reference.shape)
            labels[ours] = cut.apply(labels[cut.reference])
            start += cut.reference.size
        try:
            for node in (*port_way, *reference_way):
                if node.kind == "move":
                    labels[node] = move_labels(node, labels, self.value)
                else:
                    labels[node] = next(labels[item] for item in node.inputs if item in labels)
        except ReplayError:
            return None
        return Labels(labels[port], labels[reference], tuple(known.items()))


def _way_back(graph: Graph, end: Node, is_cut: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """Back through whatever keeps each element's identity: moves, and functions of one element."""

    def varying(node: Node) -> list[Node]:
        return [item for item in data_inputs(node) if item not in graph.static]

    def ends_here(node: Node) -> bool:
        sources = varying(node)
        keeps_elements = node.kind == "elementwise" and len(sources) == 1 and sources[0].shape == node.shape
        return is_cut(node) or not sources or not (node.kind == "move" or keeps_elements)

    return ancestry([end], ends_here, varying)
