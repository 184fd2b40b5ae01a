"""One side's computation: a list of nodes, each a replayable operation in a small vocabulary."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, Literal

from portproof.ir.place import Place

Side = Literal["reference", "port"]
Kind = Literal[
    "input", "weight", "draw", "constant", "opaque",  # leaves: their values are given, not computed
    "move", "elementwise", "reduce", "matmul", "convolution", "norm", "pool", "resize", "softmax",
    "recurrent", "loss", "custom", "other",
]  # fmt: skip
LEAVES = frozenset({"input", "weight", "draw", "constant", "opaque"})
_TO_COMPLEX = frozenset({"_fft_r2c", "_fft_c2c", "short_time", "complex", "polar", "view_as_complex"})


@dataclass(frozen=True)
class Origin:
    """Who asked for an operation."""

    layer: str = ""  # the module's path, or the reference's layer
    call: str = ""  # the function that the user called, or the reference's operation
    number: int = -1  # tells one call from the next
    places: tuple[Place, ...] = ()  # the stack, innermost first
    built_at: tuple[Place, ...] = ()  # where the module was constructed
    made_at: tuple[Place, ...] = ()  # of a buffer or a constant: where its values were made
    stock: bool = False  # the module is PyTorch's own, so its settings are in its constructor
    in_model: bool = True  # false for the arithmetic around the network, as in a loss


@dataclass(frozen=True, eq=False)
class Node:
    """One tensor, and how it is made. Nodes compare by identity."""

    side: Side
    op: str
    kind: Kind
    shape: tuple[int, ...]
    is_float: bool = True
    function: Callable[..., Any] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # by name; tensors are nodes or lists of nodes
    result: int | None = None  # which of the function's results, if it has several
    name: str = ""  # of a leaf
    value: Any = None  # of a constant
    tracked: bool = True  # false if it ran with gradients off
    origin: Origin = Origin()
    index: int = -1  # its position in the graph; -1 for a node made by an edit

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        found: list[Node] = []
        for argument in self.arguments.values():
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(item, Node) and item not in found:
                    found.append(item)
        return tuple(found)

    @cached_property
    def size(self) -> int:
        size = 1
        for length in self.shape:
            size *= length
        return size

    @cached_property
    def leaf_kinds(self) -> frozenset[Kind]:
        """The kinds of leaf that it is computed from."""
        own = [self.kind] if self.is_leaf else []
        return frozenset(own).union(*(item.leaf_kinds for item in self.inputs))

    @property
    def is_leaf(self) -> bool:
        return self.kind in LEAVES

    def changed(self, /, **arguments: Any) -> Node:
        """A copy, outside the graph, with other arguments."""
        return replace(self, arguments={**self.arguments, **arguments}, index=-1)

    def holding(self, number: float) -> Node:
        """A copy of a constant, full of another number."""
        return replace(self, value=self.value.new_full(self.shape, number), index=-1)

    def rewired(self, swap: Mapping[Node, Node]) -> Node:
        """A copy, outside the graph, that reads other nodes."""
        return self.changed(**map_nodes(self.arguments, lambda node: swap.get(node, node)))

    def __repr__(self) -> str:
        return f"<{self.side[0]}{self.index} {self.op} {self.name}{list(self.shape)}>"


def map_nodes(arguments: Mapping[str, Any], change: Callable[[Node], Any]) -> dict[str, Any]:
    """`arguments` with `change` applied to each node in them."""
    changed = {}
    for name, argument in arguments.items():
        if isinstance(argument, Node):
            argument = change(argument)
        elif isinstance(argument, list | tuple):
            argument = type(argument)(change(item) if isinstance(item, Node) else item for item in argument)
        changed[name] = argument
    return changed


def ancestry(
    ends: Iterable[Node],
    stop: Callable[[Node], bool] = lambda node: False,
    inputs: Callable[[Node], Iterable[Node]] = lambda node: node.inputs,
) -> tuple[list[Node], list[Node]]:
    """The nodes that `ends` need, inputs first, and the nodes at which `stop` ended the walk."""
    inside: list[Node] = []
    boundary: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(ends))]
    while stack:
        owner, rest = stack[-1]
        node = next(rest, None)
        if node is None:
            stack.pop()
            if owner is not None:
                inside.append(owner)
        elif node not in seen:
            seen.add(node)
            if stop(node):
                boundary.append(node)
            else:
                stack.append((node, iter(inputs(node))))
    return inside, boundary


@dataclass(eq=False)
class Graph:
    """The nodes that the outputs and the updates need, in the order in which they ran."""

    nodes: list[Node]
    outputs: dict[str, Node]
    updated: dict[str, Node]  # the new values of the weights that the pass wrote
    escapes: tuple[Origin, ...] = ()  # where float data left PyTorch, so that a replay can't follow it
    discarded: tuple[Node, ...] = ()  # calls of layers whose results nothing needs, and all that follows from them
    also_live: tuple[Node, ...] = ()

    def with_discarded(self) -> Graph:
        """As if the discarded results were needed, so that their layers can be paired."""
        nodes = sorted({*self.nodes, *ancestry(self.discarded)[0]}, key=lambda node: node.index)
        return Graph(nodes, self.outputs, self.updated, self.escapes, also_live=self.discarded)

    @cached_property
    def live(self) -> list[Node]:
        """The nodes that reach an output."""
        needed = set(ancestry([*self.outputs.values(), *self.also_live])[0])
        return [node for node in self.nodes if node in needed]

    @cached_property
    def consumers(self) -> dict[Node, list[Node]]:
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.live:
            for source in node.inputs:
                readers[source].append(node)
        return readers

    @cached_property
    def static(self) -> dict[Node, frozenset[Node]]:
        """For each node that no input reaches: the weights and draws that it is made of."""
        made_of: dict[Node, frozenset[Node]] = {}
        for node in self.nodes:
            if node.kind in ("weight", "draw"):
                made_of[node] = frozenset({node})
            elif node.kind == "opaque" and not any(made_of.get(item) for item in node.inputs):
                continue  # what it reads was not recorded
            elif node.kind not in ("input", "recurrent") and all(item in made_of for item in node.inputs):
                weighted = [any(leaf.kind == "weight" for leaf in made_of[item]) for item in node.inputs]
                # A layer applied to zeros or to noise is a layer like any other.
                is_sampled = node.op == "embedding" and bool(made_of[node.inputs[-1]])
                if not (node.kind in ("matmul", "convolution") or is_sampled) or sum(weighted) != 1:
                    made_of[node] = frozenset().union(*(made_of[item] for item in node.inputs))
        return made_of

    @cached_property
    def masks(self) -> frozenset[Node]:
        """The nodes that carry positions, labels or truth values, whatever their type."""
        found: set[Node] = set()
        spectra: set[Node] = set()  # complex numbers are no floats either, but their magnitudes are
        for node in self.nodes:
            if not node.is_float and (node.op in _TO_COMPLEX or not spectra.isdisjoint(node.inputs)):
                spectra.add(node)
            if node in self.static:
                continue
            varying = [item for item in node.inputs if self.static.get(item) != frozenset()]
            if not node.is_float or (varying and all(item in found and item not in spectra for item in varying)):
                found.add(node)
        return frozenset(found)

    def leaves(self, kind: Kind) -> list[Node]:
        return [node for node in self.nodes if node.kind == kind]

    def __str__(self) -> str:
        """A line for each node: its shape, its operation and arguments, and the user's line."""

        def text(argument: Any) -> str:
            if isinstance(argument, list | tuple):
                return f"[{', '.join(map(text, argument))}]"
            return f"%{argument.index}" if isinstance(argument, Node) else repr(argument)

        def line(node: Node) -> str:
            given = [f"{key}={text(item)}" for key, item in node.arguments.items() if item is not None]
            place = "".join(f"  # {PurePath(each.file).name}:{each.line}" for each in node.origin.places[:1])
            return f"{text(node)}: {list(node.shape)} = {node.op}({node.name or ', '.join(given)}){place}"

        return "\n".join([*map(line, self.nodes), f"return {text(list(self.outputs.values()))}"])
