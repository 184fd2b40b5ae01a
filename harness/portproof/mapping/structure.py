"""One side's graph as a graph of units."""

from __future__ import annotations

from collections.abc import Mapping

from portproof.ir.node import Graph, Node
from portproof.ir.reference import Weight
from portproof.mapping.elements import Carriers, behind_views
from portproof.mapping.loops import Cell, with_cells
from portproof.mapping.units import Unit, Use, find_units

NEAREST = 4  # a residual stream has every earlier block upstream; the latest few tell a place well enough


class Structure:
    def __init__(self, graph: Graph, weights: Mapping[str, Weight]) -> None:
        self.graph = graph
        self.weights = weights
        self.carriers = Carriers(graph)
        self.units = with_cells(graph, self.carriers, find_units(graph, self.carriers))
        self.uses: dict[Node, list[Use]] = {}  # by site
        self.reads_of: dict[Node, list[Use]] = {}  # by weight
        self.starting_at: dict[Node, list[Unit]] = {}
        self.owner: dict[Node, Unit] = {}  # of sites, results and the steps of elements
        self.using: dict[str, list[Unit]] = {}
        self.reading: dict[Node, list[Unit]] = {}  # by the tensor behind their operand
        for unit in self.units:
            self.starting_at.setdefault(unit.site, []).append(unit)
            for node in (unit.site, unit.end, *(unit.members if isinstance(unit, Cell) else ())):
                self.owner[node] = unit
            for use in unit.uses:
                self.uses.setdefault(use.site, []).append(use)
                self.reads_of.setdefault(use.elements.leaf, []).append(use)
            for leaf in unit.weights:
                self.using.setdefault(leaf.name, []).append(unit)
            for node in self.data_path(unit):
                self.reading.setdefault(node, []).append(unit)
        self.upstream: dict[Unit, tuple[Unit, ...]] = {}
        self.downstream: dict[Unit, list[Unit]] = {unit: [] for unit in self.units}
        self._connect()

    def data_path(self, unit: Unit) -> list[Node]:
        """The tensor that a unit reads. For a norm written by hand, every stage of it back to the norm's input."""
        if unit.operand is None:
            return []
        path = [behind_views(unit.operand)]
        if unit.kind == "affine" and unit.site.kind == "elementwise":
            way = [path[0]]
            while way[-1].kind in ("elementwise", "reduce") and len(way) < 10:
                varying = [behind_views(item) for item in way[-1].inputs if item not in self.graph.static]
                largest = [item for item in dict.fromkeys(varying) if item.size == max(each.size for each in varying)]
                if len(largest) != 1 or (way[-1] in self.owner and way[-1] is not unit.site):
                    break
                way += largest
                if any(reader.kind == "reduce" for reader in self._readers_past_moves(way[-1])):
                    path = list(way)
        return path

    def _readers_past_moves(self, node: Node) -> list[Node]:
        readers = self.graph.consumers[node]
        return [
            last for each in readers for last in (self._readers_past_moves(each) if each.kind == "move" else [each])
        ]

    def _connect(self) -> None:
        nearest: dict[Node, tuple[Unit, ...]] = {}
        for node in self.graph.live:
            found = {unit for item in node.inputs for unit in nearest[item]}
            nearest[node] = tuple(sorted(found, key=lambda unit: -unit.site.index)[:NEAREST])
            for unit in self.starting_at.get(node, ()):
                self.upstream[unit] = nearest[node]
                for source in nearest[node]:
                    self.downstream[source].append(unit)
                nearest[node] = (unit,)
            owner = self.owner.get(node)
            if isinstance(owner, Cell) and owner in self.upstream:
                # A cell's input and its first state come in at different steps.
                new = [source for source in nearest[node] if source not in (owner, *self.upstream[owner])]
                for source in (source for source in new if owner not in self.upstream.get(source, ())):
                    self.upstream[owner] += (source,)
                    self.downstream[source].append(owner)
            if owner is not None:
                nearest[node] = (owner,)

    def name(self, unit: Unit) -> str:
        weights = [leaf.name for leaf in unit.weights if leaf.name in self.weights]
        return self.weights[weights[0]].layer if weights else _call_name(unit.site)

    def node_name(self, node: Node) -> str:
        unit = self.owner.get(node)
        return self.name(unit) if unit and unit.weights else _call_name(node)

    def is_trainable(self, leaf: Node) -> bool:
        return leaf.name in self.weights and self.weights[leaf.name].trainable

    def in_loop(self, node: Node) -> bool:
        return isinstance(self.owner.get(node), Cell)

    def size_once_cropped(self, unit: Unit) -> int:
        """A causal convolution is often padded on both sides, and then cut back."""
        node = unit.end
        while len(readers := self.graph.consumers[node]) == 1 and (
            readers[0].op == "slice" or readers[0].kind == "elementwise"
        ):
            node = readers[0]
        return node.size

    def norm_after(self, unit: Unit) -> Unit | None:
        """The batch norm that alone reads this unit's result, and so takes its bias out again."""
        readers = self.downstream[unit]
        if len(readers) != 1 or readers[0] not in self.reading.get(unit.end, ()):
            return None
        return readers[0] if "mean" in readers[0].leaves.values() else None


def _call_name(node: Node) -> str:
    origin = node.origin
    if origin.layer and (origin.stock or origin.call[:1].isupper()):
        return origin.layer
    return f"{origin.layer}.{origin.call or node.op}".lstrip(".")
