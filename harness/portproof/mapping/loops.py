"""Recurrent cells. A cell is one unit, whether it is a PyTorch layer or a weight used again at every step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from portproof.ir.node import Graph, Node, ancestry
from portproof.ir.vocabulary import number_in
from portproof.mapping.elements import Carriers, Elements, behind_views
from portproof.mapping.units import Unit

Gates = list[list[Elements]]  # for each gate, its block of a weight
_SUMS = frozenset({"add", "mul", "sub"})


@dataclass(eq=False, repr=False)
class Cell(Unit):
    input_gates: Gates = field(default_factory=list)
    hidden_gates: Gates = field(default_factory=list)
    biases: list[Gates] = field(default_factory=list)
    members: frozenset[Node] = frozenset()  # the nodes of all its steps
    convention: Literal["torch", "keras", "tf1", "unknown"] = "unknown"  # whose gate order it probably has
    forget_bias: float = 0.0  # a constant that it adds to one gate at run time

    @property
    def weights(self) -> list[Node]:
        blocks = [*self.input_gates, *self.hidden_gates, *(gate for bias in self.biases for gate in bias)]
        return list(dict.fromkeys(elements.leaf for block in blocks for elements in block))

    @property
    def dimensions(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        return len(self.hidden_gates), self.input_gates[0][0].shape, self.hidden_gates[0][0].shape


def with_cells(graph: Graph, carriers: Carriers, units: list[Unit]) -> list[Unit]:
    """`units`, with the layers of each unrolled cell made one, and PyTorch's recurrent layers added."""
    cells = _layers(graph, carriers) + _Unrolled(graph, units).cells()
    owned = {leaf for cell in cells for leaf in cell.weights}
    rest = [unit for unit in units if not unit.weights or not owned.issuperset(unit.weights)]
    return sorted([*rest, *cells], key=lambda unit: unit.site.index)


def _blocks(parts: list[Elements], width: int, columns: slice = slice(None)) -> Gates:
    def block(elements: Elements, start: int) -> Elements:
        return elements.arranged(
            lambda p: p[start : start + width] if p.dim() == 1 else p[start : start + width, columns]
        )

    return (
        [[block(elements, start) for elements in parts] for start in range(0, parts[0].shape[0], width)]
        if parts
        else []
    )


def _layers(graph: Graph, carriers: Carriers) -> list[Cell]:
    calls: dict[int, list[Node]] = {}
    for node in graph.live:
        if node.kind == "recurrent":
            calls.setdefault(id(node.arguments), []).append(node)  # the results of one call share their arguments
    cells = []
    for results in calls.values():
        node = results[0]
        width = node.arguments["hidden_kernel"].shape[1]
        names = ("input_kernel", "hidden_kernel", "input_bias", "hidden_bias")
        inputs, hidden, *biases = (_blocks(carriers.of(node.arguments[n]), width) for n in names if node.arguments[n])
        if inputs and hidden:
            cell = Cell("cell", node, node.arguments["input"], node, members=frozenset(results), convention="torch")
            cell.input_gates, cell.hidden_gates, cell.biases = inputs, hidden, [bias for bias in biases if bias]
            cells.append(cell)
    return cells


class _Unrolled:
    def __init__(self, graph: Graph, units: list[Unit]) -> None:
        self.graph = graph
        self.at = {unit.site: unit for unit in units if unit.kind == "linear"}
        self.shifts = {unit.site: unit for unit in units if list(unit.leaves.values()) == ["shift"]}
        self.uses: dict[object, list[Unit]] = {}
        for unit in self.at.values():
            self.uses.setdefault(_key(unit), []).append(unit)

    def cells(self) -> list[Cell]:
        fed_by = {key: self._feeders(uses[-1].operand) for key, uses in self.uses.items() if len(uses) > 1}
        looped = [key for key, feeders in fed_by.items() if key in feeders]
        cells: list[Cell] = []
        while looped:
            group = [key for key in looped if key in fed_by[looped[0]] and looped[0] in fed_by[key]]
            looped = [key for key in looped if key not in group]
            # A reset gate may reach the state only through the candidate's kernel.
            shape = self.uses[group[0]][0].kernel[0].shape
            inner = {key for member in group for key in fed_by[member] if group[0] in fed_by.get(key, ())}
            group += [key for key in inner - {*group, *looped} if self.uses[key][0].kernel[0].shape == shape]
            if (cell := self._cell(_in_order([self.uses[key][-1] for key in group]))) is not None:
                cells.append(cell)
        return cells

    def _feeders(self, node: Node | None) -> set[object]:
        sites = ancestry([node] if node else [], self.at.__contains__)[1]
        return {_key(self.at[site]) for site in sites}

    def _cell(self, hidden: list[Unit]) -> Cell | None:
        """`hidden` holds the last use of each kernel that reads the state."""
        sums = self._gate_sums(hidden)
        inside, sites = ancestry(sums, lambda node: not _is_sum(node) or node in self.graph.static)
        inputs = _in_order([self.at[site] for site in sites if site in self.at and self.at[site] not in hidden])
        columns = self._columns(hidden)
        if not inputs and columns is None:
            return None  # a layer that is merely applied twice
        reads, fed_back, operand = columns or (slice(None), slice(None), inputs[0].operand)
        width = len(range(hidden[0].kernel[0].shape[1])[fed_back])
        inputs = inputs if columns is None else hidden
        first = min((self.uses[_key(unit)][0].site for unit in (*inputs, *hidden)), key=lambda site: site.index)
        cell = Cell("cell", first, self.at[first].operand if columns else operand, first)
        cell.input_gates = [gate for unit in inputs for gate in _blocks(unit.kernel, width, reads)]
        cell.hidden_gates = [gate for unit in hidden for gate in _blocks(unit.kernel, width, fed_back)]
        count = len(cell.hidden_gates)
        if len(cell.input_gates) != count or any(gate[0].shape[0] != width for gate in cell.input_gates):
            return None
        loose = [self.shifts[node] for node in inside if node in self.shifts]
        loose_elements = [elements.without_repeats() for unit in loose for elements in unit.carried.values()]
        biases = [
            [gate for unit in inputs for gate in _blocks(unit.bias, width)],
            [gate for unit in hidden if columns is None for gate in _blocks(unit.bias, width)],
            [gate for elements in sorted(loose_elements, key=_position) for gate in _blocks([elements], width)],
        ]
        cell.biases = [bias for bias in biases if len(bias) == count]
        cell.members = self._members(hidden, inside)
        added = [number_in(node.arguments["other"]) for node in inside if node.op == "add"]
        cell.forget_bias = next((number for number in added if number), 0.0) if count == 4 else 0.0
        if first.origin.call in ("lstm_cell", "gru_cell"):
            cell.convention = "torch"
        elif first.origin.call[:1].isupper():  # one of TensorFlow's operations
            cell.convention = "keras" if columns is None else "tf1"
        return cell

    def _gate_sums(self, hidden: list[Unit]) -> list[Node]:
        found, queue = [], [unit.site for unit in hidden]
        while queue:
            found.append(node := queue.pop())
            queue += [reader for reader in self.graph.consumers[node] if _is_sum(reader) and reader not in found]
        return found

    def _columns(self, hidden: list[Unit]) -> tuple[slice, slice, Node] | None:
        """For a kernel that reads the input and the state joined: the columns of each, and the input."""
        joined = behind_views(hidden[0].operand) if hidden[0].operand else None
        if joined is None or joined.op != "cat" or len(parts := joined.arguments["tensors"]) != 2:
            return None
        is_state = [not self._feeders(part).isdisjoint(map(_key, hidden)) for part in parts]
        if is_state[0] == is_state[1]:
            return None
        split = parts[0].shape[joined.arguments["dim"]]
        before, after = slice(None, split), slice(split, None)
        return (after, before, parts[1]) if is_state[0] else (before, after, parts[0])

    def _members(self, hidden: list[Unit], sums: list[Node]) -> frozenset[Node]:
        first, last = self.uses[_key(hidden[0])][0].site, hidden[0].site
        between = {first}
        for node in ancestry([last], lambda node: node.index < first.index)[0]:
            if any(item in between for item in node.inputs):
                between.add(node)
        # The last step feeds no later one, but it comes from the same lines.
        lines = {_line(node) for node in (*between, *sums)}
        for node in self.graph.live:
            if node.index > first.index and _line(node) in lines and any(item in between for item in node.inputs):
                between.add(node)
        return frozenset(between | set(sums))


def _key(unit: Unit) -> object:
    return unit.kernel[0].key


def _position(elements: Elements) -> tuple[int, int]:
    return elements.leaf.index, elements.key[1]


def _in_order(units: list[Unit]) -> list[Unit]:
    """Blocks of one weight as they lie in it; separate weights as they were declared."""
    return sorted(units, key=lambda unit: _position(unit.kernel[0]))


def _is_sum(node: Node) -> bool:
    return node.op in _SUMS or (node.kind == "move" and node.op not in ("cat", "stack"))


def _line(node: Node) -> object:
    return node.op, node.origin.layer, node.origin.call, node.origin.places
