"""Units: an operation, or a few, with the weights or the random draws that it reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import torch

from portproof.ir.node import Graph, Node, ancestry
from portproof.ir.replay import ReplayError
from portproof.ir.vocabulary import LOOKUPS, number_in
from portproof.mapping.elements import Carriers, Elements, data_inputs, fixed_positions, move_labels

Role = Literal["scale", "shift", "mean", "variance", "noise", "kernel", "other"]
_AFFINE = frozenset({"add", "sub", "rsub", "mul", "div", "neg"})
_LEAST_OFFSET = 0.1  # a smaller one is an epsilon, which both sides must have
_NORM_ROLES: dict[str, Role] = {"weight": "scale", "bias": "shift", "running_mean": "mean", "running_var": "variance"}


@dataclass(frozen=True, eq=False)
class Use:
    """One weight, as one operation on activations reads it."""

    site: Node
    node: Node  # the derived weight that the site reads: whatever is computed from weights alone
    elements: Elements  # the weight's elements in it
    role: Role

    @cached_property
    def indices(self) -> torch.Tensor:
        """The flat positions that are read, each once."""
        is_read = torch.zeros(self.elements.leaf.size + 1, dtype=torch.bool)
        is_read[self.elements.without_broadcast().listed()] = True
        return is_read[:-1].nonzero()[:, 0]

    @cached_property
    def offset(self) -> float:
        """What is added to a gain before it is used, as in 1 + w. That changes neither the function nor a gradient."""
        reached = {self.elements.leaf}
        for node in ancestry([self.node])[0] if self.role == "scale" else ():
            if node.kind == "move" and not reached.isdisjoint(node.inputs):
                reached.add(node)
            elif node.op in ("add", "sub") and not reached.isdisjoint(node.inputs):
                first, second = (number_in(node.arguments[name]) or 0.0 for name in ("self", "other"))
                sign = node.arguments["alpha"] * (1 if node.op == "add" else -1)
                added = second * sign if node.arguments["self"] in reached else first * (sign == 1)
                return added if abs(added) >= _LEAST_OFFSET else 0.0
        return 0.0


@dataclass(eq=False)
class Unit:
    kind: Literal["linear", "affine", "random", "cell"]
    site: Node  # the first operation that reads its weights
    operand: Node | None  # the activation that they meet there
    end: Node  # its result
    # linear: the kernel as (out, in, *window), the bias as (out,), and the groups of outputs that go separate ways
    kernel: list[Elements] = field(default_factory=list)
    bias: list[Elements] = field(default_factory=list)
    pieces: list[torch.Tensor | slice] = field(default_factory=lambda: [slice(None)])
    leaves: dict[Node, Role] = field(default_factory=dict)  # its other weights and draws
    carried: dict[Node, Elements] = field(default_factory=dict)  # each of those, as laid over the operand
    uses: list[Use] = field(default_factory=list)  # every reading of its weights

    @property
    def weights(self) -> list[Node]:
        found = [elements.leaf for elements in (*self.kernel, *self.bias)] + list(self.leaves)
        return [leaf for leaf in dict.fromkeys(found) if leaf.kind == "weight"]

    def __repr__(self) -> str:
        return f"<{self.kind} {self.site} {[leaf.name for leaf in self.weights]}>"


def comparable(port: Unit, reference: Unit) -> tuple[Unit, Unit]:
    """A transposed convolution of a single pixel, as generators start with, may stand for a dense layer."""

    def as_dense(unit: Unit, other: Unit) -> Unit:
        site = unit.site
        if unit.kind != "linear" or other.site.kind != "matmul" or not site.arguments.get("transposed"):
            return unit
        if site.shape[2:] != site.arguments["weight"].shape[2:] or max(site.arguments["input"].shape[2:]) > 1:
            return unit
        kernel = [
            elements.arranged(lambda positions: positions.movedim(1, -1).flatten(0, -2)) for elements in unit.kernel
        ]
        return replace(unit, kernel=kernel, bias=[])

    return as_dense(port, reference), as_dense(reference, port)


def feature_axis(unit: Unit, of_result: bool) -> int:
    """Where a linear unit's operand, or its result, has its features."""
    site = unit.site
    if site.kind == "convolution":
        return 1
    weight_first = unit.kind == "linear" and site.kind == "matmul" and site.arguments["self"] is not unit.operand
    return -2 if weight_first and len(site.shape if of_result else site.inputs[-1].shape) > 1 else -1


def find_units(graph: Graph, carriers: Carriers) -> list[Unit]:
    return _Finder(graph, carriers).run()


class _Finder:
    def __init__(self, graph: Graph, carriers: Carriers) -> None:
        self.graph = graph
        self.carriers = carriers
        self.units: list[Unit] = []
        self.bias_sites: set[Node] = set()
        self.affine_at: dict[Node, Unit] = {}

    def run(self) -> list[Unit]:
        static = self.graph.static
        for node in self.graph.live:
            held = [item for item in node.inputs if static.get(item)]
            if node in static or not held:
                continue
            operand = next((item for item in node.inputs if item not in static and item.is_float), None)
            self._add_random(node, operand, held)
            if node.kind == "recurrent" or node in self.bias_sites:
                continue
            if (linear := self._linear(node)) is not None:
                self.units.append(linear)
            else:
                self._add_affine(node, operand, held)
        for unit in self.units:
            if unit.kind == "affine":
                unit.end = self._affine_end(unit)
        return self.units

    def _add_random(self, node: Node, operand: Node | None, held: list[Node]) -> None:
        for item in held:
            for leaf in sorted(self.graph.static[item], key=lambda leaf: leaf.index):
                if leaf.kind == "draw" and not any(leaf in unit.leaves for unit in self.units if unit.kind == "random"):
                    carried = {elements.leaf: elements for elements in self.carriers.of(item) if elements.leaf is leaf}
                    self.units.append(Unit("random", node, operand, node, leaves={leaf: "noise"}, carried=carried))

    def _linear(self, node: Node) -> Unit | None:
        static = self.graph.static
        weighted = [item for item in node.inputs if any(leaf.kind == "weight" for leaf in static.get(item, ()))]
        is_lookup = node.op in LOOKUPS and len(node.inputs) == 2 and len(node.inputs[0].shape) == 2
        if len(weighted) != 1 or not (node.kind in ("matmul", "convolution") or is_lookup):
            return None
        weight = weighted[0]
        operand = next(item for item in node.inputs if item is not weight)
        unit = Unit("linear", node, operand, node)
        if node.op == "bmm" and weight.shape[0] > 1 and all(_repeats(c, 0) for c in self.carriers.of(weight)):
            carried = [elements.arranged(lambda positions: positions[0]) for elements in self.carriers.of(weight)]
        else:
            carried = self.carriers.of(weight)
        whole = [
            elements for elements in carried if not any(_repeats(elements, axis) for axis in range(len(elements.shape)))
        ]
        unit.kernel = [elements.arranged(lambda p: as_kernel(p, node, weight)) for elements in whole]
        if not unit.kernel:
            return None
        unit.leaves = {leaf: "other" for leaf in _ordered(static[weight]) if all(leaf is not c.leaf for c in whole)}
        unit.uses = [Use(node, weight, elements, "kernel") for elements in self.carriers.of(weight)]
        unit.uses = [use for use in unit.uses if use.elements.leaf.kind == "weight"]
        self._add_bias(unit)
        unit.pieces = self._pieces(unit) or unit.pieces
        return unit

    def _add_bias(self, unit: Unit) -> None:
        node, width = unit.end, unit.kernel[0].shape[0]
        while len(readers := self.graph.consumers[node]) == 1:
            previous, node = node, readers[0]
            others = [item for item in node.inputs if item is not previous]
            if node.op == "add" and len(others) == 1 and self.graph.static.get(others[0]):
                bias = [elements.without_repeats() for elements in self.carriers.of(others[0])]
                is_new = all(
                    elements.leaf.kind == "weight" and elements.positions.numel() == width for elements in bias
                )
                if bias and is_new and len(self.graph.static[others[0]]) == len(bias):
                    unit.bias, unit.end = bias, node
                    unit.uses += [Use(node, others[0], elements, "shift") for elements in self.carriers.of(others[0])]
                    self.bias_sites.add(node)
                return
            scales = node.op in ("mul", "div") and number_in(node.arguments["other"]) is not None
            if not scales and (node.kind != "move" or any(item.is_float for item in others)):
                return

    def _pieces(self, unit: Unit) -> list[torch.Tensor | slice] | None:
        """Fused layers (query, key and value; a mean and a variance) are split where their result is."""
        ends = set(self.graph.outputs.values())
        whole = unit.end
        for _ in range(3):  # a conditioning may be added, or a gate applied, before the split
            readers = self.graph.consumers[whole]
            if len(readers) == 1 and readers[0].kind == "elementwise" and readers[0].shape == whole.shape:
                whole = readers[0]
        moves, exits, queue = [], [], [whole]
        while queue:
            node = queue.pop()
            readers = self.graph.consumers[node]
            onward = [reader for reader in readers if reader.kind == "move" and data_inputs(reader) == [node]]
            moves += onward
            queue += onward
            if len(onward) < len(readers) or node in ends:
                exits.append(node)
        if len(exits) < 2 or not any(move.op in ("slice", "select") for move in moves):
            return None
        width = unit.kernel[0].shape[0]
        try:
            labels = {unit.site: self._output_labels(unit, width)}
            for node in ancestry(exits, lambda node: node.index <= unit.site.index or node in self.graph.static)[0]:
                if (source := next((item for item in node.inputs if item in labels), None)) is None:
                    continue
                labels[node] = move_labels(node, labels, fixed_positions) if node.kind == "move" else labels[source]
        except (ReplayError, RuntimeError):
            return None
        rows: dict[Node, set[int]] = {}
        for node in exits:
            readers = self.graph.consumers[node]
            # Heads that are split off and stacked along the batch still go one way.
            is_stacked = len(readers) == 1 and readers[0].op == "cat" and readers[0].arguments["dim"] == 0
            held = labels[node][labels[node] >= 0].unique().tolist()
            rows.setdefault(readers[0] if is_stacked else node, set()).update(held)
        groups = sorted({tuple(sorted(group)) for group in rows.values()})
        if len(groups) < 2 or sorted(row for group in groups for row in group) != list(range(width)):
            return None
        return [
            slice(group[0], group[-1] + 1) if group[-1] - group[0] + 1 == len(group) else torch.tensor(group)
            for group in groups
        ]

    def _output_labels(self, unit: Unit, width: int) -> torch.Tensor:
        shape = [1] * len(unit.site.shape)
        shape[feature_axis(unit, of_result=True)] = width
        return torch.arange(width).reshape(shape).expand(unit.site.shape)

    def _add_affine(self, node: Node, operand: Node | None, held: list[Node]) -> None:
        roles: dict[Node, Role] = {}
        carried: dict[Node, Elements] = {}
        uses: list[Use] = []
        for name, item in node.arguments.items():
            for each in item if isinstance(item, list) else [item]:
                if isinstance(each, Node) and each in held:
                    found = {
                        elements.leaf: elements for elements in self.carriers.of(each) if elements.leaf.kind == "weight"
                    }
                    carried |= found if node.kind == "elementwise" else {}
                    own = dict(reversed([*self._roles(each, _role_at(node, name))]))
                    roles |= {leaf: own[leaf] for leaf in reversed(own) if leaf in found and leaf not in roles}
                    parts = {elements.key: elements for elements in self.carriers.of(each) if elements.leaf in found}
                    uses += [Use(node, each, elements, own[elements.leaf]) for elements in parts.values()]
        if not roles:
            return
        unit = self._continued(operand, roles) if node.kind == "elementwise" else None
        if unit is None:
            unit = Unit("affine", node, operand, node)
            self.units.append(unit)
        unit.leaves, unit.carried, unit.end = roles | unit.leaves, carried | unit.carried, node
        unit.uses += uses
        self.affine_at[node] = unit

    def _roles(self, node: Node, role: Role) -> Iterator[tuple[Node, Role]]:
        if node.kind == "weight":
            yield node, role
        for name, item in node.arguments.items():
            inner = role
            if node.op in ("sqrt", "rsqrt") or (
                node.op == "pow" and abs(number_in(node.arguments.get("exponent")) or 0) == 0.5
            ):
                inner = "variance"
            elif role in ("shift", "mean") and (node.op == "neg" or (node.op, name) == ("sub", "other")):
                inner = "mean" if role == "shift" else "shift"
            for each in item if isinstance(item, list) else [item]:
                if isinstance(each, Node) and self.graph.static.get(each):
                    yield from self._roles(each, inner)

    def _continued(self, operand: Node | None, roles: dict[Node, Role]) -> Unit | None:
        """The unit that this site goes on with, as the shift of a norm goes on from its scale."""
        frontier = [operand] if operand else []
        last = next((unit for unit in self.units[-1:] if roles.keys() <= unit.leaves.keys()), None)
        for _ in range(6):
            # A norm may scale its gain and its offset separately, both made of the same statistic.
            if last is not None and last.operand and last.operand in frontier and self._is_statistic(last.operand):
                return last
            for node in frontier:
                if (unit := self.affine_at.get(node)) is not None:
                    new = {role for leaf, role in roles.items() if leaf not in unit.leaves}
                    taken = set(unit.leaves.values())
                    return None if new and (new & taken or "shift" in taken or "other" in new) else unit
            onward = [node for node in frontier if node.kind in ("move", "elementwise") and node not in self.bias_sites]
            shares = any(leaf in unit.leaves for unit in self.units[-2:] for leaf in roles)
            onward = [node for node in onward if shares or node.kind == "move" or node.op in _AFFINE]
            frontier = [item for node in onward for item in node.inputs if item not in self.graph.static]
        return None

    def _affine_end(self, unit: Unit) -> Node:
        """TensorFlow applies a norm's weights to its statistics first; the unit ends where they reach the data."""
        if unit.operand is None or unit.site.kind != "elementwise" or not self._is_statistic(unit.operand):
            return unit.end
        waiting = {unit.site, unit.end}
        for _ in range(12):
            node = min(waiting, key=lambda node: node.index)
            if len(waiting) == 1 and node.index >= unit.end.index and node.size > unit.operand.size:
                return node
            readers = self.graph.consumers[node]
            if not readers or any(reader.op not in _AFFINE and reader.kind != "move" for reader in readers):
                break
            waiting = (waiting - {node}) | set(readers)
        return unit.end

    def _is_statistic(self, node: Node) -> bool:
        def is_source(item: Node) -> bool:
            return item.kind not in ("elementwise", "move") or item in self.graph.static or item.size > node.size

        sources = ancestry([node], lambda item: is_source(item) or item in self.affine_at)[1]
        return all(item.kind == "reduce" for item in sources if item not in self.graph.static)


def _role_at(node: Node, argument: str) -> Role:
    if node.kind == "norm":
        return _NORM_ROLES.get(argument, "other")
    if node.op in ("mul", "div"):
        return "scale"
    if node.op in ("add", "sub"):
        return "mean" if (node.op, argument) == ("sub", "other") else "shift"
    return "other"


def as_kernel(positions: torch.Tensor, site: Node, weight: Node) -> torch.Tensor:
    """(out, in, *window), without the window's axes of length one, so that a 1x1 convolution is a dense layer."""
    if site.kind == "convolution":
        if site.arguments["transposed"]:
            positions = positions.unflatten(0, (site.arguments["groups"], -1)).transpose(1, 2).flatten(0, 1)
        return positions.squeeze(tuple(range(2, positions.dim())))
    if positions.dim() == 1:
        return positions[None]
    weight_first = site.kind == "matmul" and site.arguments["self"] is weight
    return (positions if weight_first else positions.transpose(-1, -2)).flatten(0, -2)


def _repeats(elements: Elements, axis: int) -> bool:
    return elements.shape[axis] > 1 and elements.positions.stride(axis) == 0


def _ordered(leaves: frozenset[Node]) -> list[Node]:
    return sorted((leaf for leaf in leaves if leaf.kind == "weight"), key=lambda leaf: leaf.index)
