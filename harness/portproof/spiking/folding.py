"""Folding a port's T steps into one, so that it can be aligned like any other.

A sum over time passes backwards through every linear operation, until it reaches the inputs or a neuron's spikes.
Each neuron becomes a ReLU: it marks the place, and the neuron itself is judged in real runs.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from portproof.ir.node import Graph, Node, Origin, ancestry, map_nodes
from portproof.ir.vocabulary import kind_of, number_in
from portproof.spiking.encoders import Encoder, encoded_values, measure
from portproof.spiking.recording import NEURON
from portproof.spiking.terms import (
    Clock,
    Scrambled,
    Unfoldable,
    WeightedNode,
    expanded,
    one_step,
    stride_at,
    stride_in,
    time_axis,
)

aten = torch.ops.aten
_RESHAPES = ("reshape", "squeeze", "unsqueeze")


@dataclass(frozen=True)
class NeuronLayer:
    """One layer of neurons, over all steps."""

    module: str
    calls: tuple[int, ...]  # which of the module's calls
    stride: int | None  # of time, if one call holds every step
    gain: float
    current: Node  # in the folded graph: the input, reduced over time and times the gain
    spikes: Node


@dataclass(frozen=True)
class Folded:
    graph: Graph
    sites: list[NeuronLayer]
    nonlinear: list[Node]  # operations on spikes for which the sum of the results is not the result of the sum
    scrambled: list[tuple[Node, Node]]  # a sum over time, and the node whose order of steps it misreads
    encoded: list[Node]  # what random spikes stand for
    miscounted: dict[Node, float]  # additions of a bias, and how many times the real port counts it


@dataclass(frozen=True)
class _Summand:
    node: Node
    factor: float
    scaled_at: Origin | None
    added_at: Origin


def fold(graph: Graph, clock: Clock, gains: Mapping[str, float]) -> Folded:
    folder = _Folder(graph, clock, gains)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 8 * len(graph.nodes))  # a few frames for each operation of one step
    try:
        outputs = {path: folder.total([WeightedNode(node, 1.0)]) for path, node in graph.outputs.items()}
    except Unfoldable as problem:
        problem.outputs = list(graph.outputs.values())
        raise
    finally:
        sys.setrecursionlimit(limit)
    needed = set(ancestry(outputs.values())[0])
    return Folded(
        Graph([node for node in folder.nodes if node in needed], outputs, {}, escapes=graph.escapes),
        [site for site in folder.sites if site.spikes in needed],
        [node for node in folder.nonlinear if node in needed],
        folder.scrambled,
        [node for node in folder.encoded if node in needed],
        {node: times for node, times in folder.miscounted.items() if node in needed},
    )


class _Folder:
    def __init__(self, graph: Graph, clock: Clock, gains: Mapping[str, float]) -> None:
        self.graph, self.gains = graph, gains
        self.steps, self.unit, self.axis = clock.steps, clock.unit, clock.axis
        calls = [node.arguments for node in graph.nodes if node.op == NEURON]
        self._looped = {call["module"] for call in calls if call["call"] == self.steps - 1 > 0}
        self.nodes: list[Node] = []
        self.sites: list[NeuronLayer] = []
        self.nonlinear: list[Node] = []
        self.scrambled: list[tuple[Node, Node]] = []
        self.encoded: list[Node] = []
        self.miscounted: dict[Node, float] = {}
        self._done: dict[Hashable, Node] = {}
        self._spiking: set[Node] = set()
        for node in graph.nodes:
            if node.op == NEURON or any(source in self._spiking for source in node.inputs):
                self._spiking.add(node)

    def total(self, terms: list[WeightedNode], shape: tuple[int, ...] | None = None) -> Node:
        """A folded node that equals the weighted sum."""
        shape = shape or one_step(terms[0].node, terms[0].stride, self.steps)
        origin = terms[0].node.origin
        groups = self._groups(expanded(terms, self.graph, self.steps))
        key = tuple((term.node, term.stride, round(term.weight, 12)) for group in groups for term in group)
        if not groups:
            return self._add(Node("port", "constant", "constant", shape, value=torch.zeros(shape), origin=origin))
        if key not in self._done:
            summands: list[_Summand] = []
            for group in groups:
                summand = _Summand(*self._group(group), group[0].scaled_at, group[0].added_at or origin)
                is_bias = bool(summands) and self._is_weight(group[0].node)
                summands.append(self._with_bias(summands.pop(), summand) if is_bias else summand)
            first, *rest = (self._scaled(each.node, each.factor, each.scaled_at or each.added_at) for each in summands)
            for node, summand in zip(rest, summands[1:], strict=True):
                first = self._sum(first, node, summand.added_at)
            self._done[key] = first
        return self._done[key]

    def _with_bias(self, layer: _Summand, bias: _Summand) -> _Summand:
        """A bias stays beside its layer. One that counts T times too much or too little is noted, and counted once."""
        plain, factor = self._unscaled(bias.node)
        bias, times = replace(bias, node=plain), factor * bias.factor / layer.factor
        if self.steps > 1 and any(math.isclose(times, wrong, rel_tol=1e-6) for wrong in (self.steps, 1 / self.steps)):
            added = self._sum(layer.node, bias.node, bias.added_at)
            self.miscounted[added] = times
        else:
            added = self._sum(layer.node, self._scaled(bias.node, times, bias.scaled_at), bias.added_at)
        return replace(layer, node=added)

    def _unscaled(self, node: Node) -> tuple[Node, float]:
        """A bias without the constant, such as 1 / T, that it was multiplied by."""
        source, number = node.arguments.get("self"), number_in(node.arguments.get("other"))
        if not isinstance(source, Node) or not (node.kind == "move" or (node.op in ("mul", "div") and number)):
            return node, 1.0
        plain, factor = self._unscaled(source)
        if number:
            return plain, factor * (number if node.op == "mul" else 1 / number)
        return node if plain is source else self._add(node.changed(self=plain)), factor

    def _groups(self, terms: list[WeightedNode]) -> list[list[WeightedNode]]:
        """Each group is one operation at its several steps."""
        alike: dict[Hashable, list[WeightedNode]] = {}
        for term in terms:
            alike.setdefault((self._signature(term.node), term.stride), []).append(term)
        groups = []
        for members in alike.values():
            members.sort(key=lambda term: term.node.index)
            in_loop = len(members) % self.steps == 0 and members[0].stride is None
            streams = len(members) // self.steps if in_loop else 1
            if members[0].stride is not None:
                streams = len(members)
            groups += [members[first::streams] for first in range(streams)]
        return groups

    def _signature(self, node: Node) -> Hashable:
        if node.is_leaf:
            return (node.kind, node.name, node.shape, node.value.sum().item() if node.kind == "constant" else 0)
        skipped = ("index", "start", "end") if node.op in ("select", "slice") and self._picks_step(node) else ("call",)
        arguments = {name: value for name, value in node.arguments.items() if name not in skipped}
        is_static = node in self.graph.static
        described = map_nodes(
            arguments, lambda item: self._signature(item) if is_static or self._is_weight(item) else ""
        )
        return (
            node.op,
            node.result,
            node.shape,
            repr(sorted(described.items())),
            node.arguments["self"] if "end" in skipped else None,
        )

    def _is_weight(self, node: Node) -> bool:
        return any(leaf.kind == "weight" for leaf in self.graph.static.get(node, ()))

    def _picks_step(self, node: Node) -> bool:
        source, axis = node.arguments["self"], node.arguments["dim"]
        return source.size == node.size * self.steps and source.shape[axis] % self.steps == 0

    def _group(self, group: list[WeightedNode]) -> tuple[Node, float]:
        """The group's sum: the operation once, at its natural weight, and the factor that is left over."""
        node, stride = group[0].node, group[0].stride
        count = len(group) * (1 if stride is None else self.steps)
        mean_weight = sum(term.weight for term in group) / len(group)
        linear = node.op == NEURON or is_linear(node, self.graph)
        # Spikes are taken in the reference's units. Other values that repeat are taken once.
        takes_unit = count > 1 and (linear or (node in self._spiking and node.op != "batch_norm"))
        natural = self.unit if takes_unit and node not in self.graph.static else 1 / count
        if not mean_weight:
            raise Unfoldable(node, "its steps cancel one another")
        members = [WeightedNode(term.node, term.weight * natural / mean_weight, stride) for term in group]
        key = ("group", *((term.node, stride, round(term.weight, 12)) for term in members))
        if key not in self._done:
            self._done[key] = self._operation(members, count)
            if count > 1 and not linear and node in self._spiking and node.op != "batch_norm":
                self.nonlinear.append(self._done[key])
        return self._done[key], mean_weight / natural

    def _operation(self, members: list[WeightedNode], count: int) -> Node:
        node, stride = members[0].node, members[0].stride
        shape = one_step(node, stride, self.steps)
        if node.op == NEURON:
            return self._site(members, count)
        if source := encoded_values(node, self.graph):
            return self._encoder(members, measure(node, source))
        if node.is_leaf or node in self.graph.static:
            if stride is not None:
                return self._over_time(members[0])
            return self._copy(node)
        if count == 1 and node.op in ("sum", "mean") and node in self._spiking and (summed := self._time_sum(node)):
            return summed
        if len(members) == self.steps and node.op in ("select", "slice") and self._picks_step(node):
            source = node.arguments["self"]
            axis = node.arguments["dim"] % len(source.shape)
            inner = stride_at(source.shape, axis, source.shape[axis] // self.steps)
            return self._reshaped(self.total([WeightedNode(source, members[0].weight, inner)]), shape, node.origin)
        if stride is not None and (parts := self._steps_of(members[0])):
            return self._reshaped(self.total(parts), shape, node.origin)
        arguments = {name: self._argument(members, name) for name in node.arguments}
        if node.op in _RESHAPES:
            return self._reshaped(arguments["self"], shape, node.origin)
        if node.op == "expand":
            arguments["size"] = list(shape)
        if node.op == "slice" and arguments["self"].shape == shape:
            return arguments["self"]  # type: ignore[no-any-return]
        return self._add(replace(node, shape=shape, arguments=arguments))

    def _argument(self, members: list[WeightedNode], name: str) -> Any:
        node, stride = members[0].node, members[0].stride
        given = [term.node.arguments[name] for term in members]

        def folded(operands: Sequence[Node]) -> Node:
            first = operands[0]
            is_data = node.op in ("cat", "stack") or (
                node.kind in ("matmul", "convolution") and not self._is_weight(first)
            )
            if all(item in self.graph.static for item in operands) and not is_data:
                return self._copy(first)
            strides = [None if stride is None else stride_in(item, node, stride, self.steps) for item in operands]
            same_at_every_step = strides[0] is None and all(item is first for item in operands)
            others = [other for other in node.inputs if other is not first and other not in self.graph.static]
            if same_at_every_step and others and not is_data:
                return self.total([WeightedNode(first, 1.0)])  # a factor of the operand that does change
            repeats = self.steps if stride is not None and strides[0] is None else 1
            terms = zip(operands, members, strides, strict=True)
            return self.total([WeightedNode(item, term.weight * repeats, at, node.origin) for item, term, at in terms])

        if isinstance(given[0], Node):
            return folded(given)
        if isinstance(given[0], list | tuple) and any(isinstance(item, Node) for item in given[0]):
            return [folded(column) if isinstance(column[0], Node) else column[0] for column in zip(*given, strict=True)]
        return given[0]

    def _steps_of(self, term: WeightedNode) -> list[WeightedNode]:
        """If this node is where the steps are put together: the steps."""
        node, stride = term.node, term.stride
        assert stride is not None
        parts: list[Node] = []
        if node.op == "overwrite_elements":
            while node.op == "overwrite_elements" and node.arguments["source"].size * self.steps == node.size:
                parts.insert(0, node.arguments["source"])
                node = node.arguments["self"]
            return [WeightedNode(part, term.weight) for part in parts]
        place = time_axis(node.shape, stride, self.steps)
        if node.op in ("stack", "cat"):
            axis, parts = node.arguments["dim"] % len(node.shape), node.arguments["tensors"]
            steps = [part for part in parts if part.kind != "constant" or bool(part.value.any())]
            if any(part.size * self.steps != node.size for part in steps) or (place and place[0] != axis):
                return []
        elif node.op in ("expand", "repeat") and node.arguments["self"].size * self.steps == node.size:
            source = node.arguments["self"]
            padded = (1,) * (len(node.shape) - len(source.shape)) + source.shape
            axis = next(axis for axis, length in enumerate(node.shape) if length != padded[axis])
            steps = [source] * self.steps
        else:
            return []
        if place != (axis, node.shape[axis] // self.steps):
            raise Scrambled(node, "its steps are in another order")
        return [WeightedNode(part, term.weight) for part in steps]

    def _time_sum(self, node: Node) -> Node | None:
        """The folded form of a sum or mean, if one of its axes is time."""
        source = node.arguments["self"]
        axes = [axis % len(source.shape) for axis in node.arguments.get("dim") or ()]
        misread = None
        candidates = [(axis, stride_at(source.shape, axis, 1)) for axis in axes if source.shape[axis] == self.steps]
        # If the steps are not where the sum takes them to be, they are outermost, or just inside the batch.
        repairs = [(axis, stride) for axis, _ in candidates for stride in (source.size // self.steps, _inner(source))]
        for attempt, (axis, stride) in enumerate(candidates + repairs):
            if attempt >= len(candidates) and misread is None:
                break
            try:
                summed = self.total([WeightedNode(source, self.unit, stride)])
            except Unfoldable as problem:
                misread = misread or (problem.node if isinstance(problem, Scrambled) else None)
                continue
            if attempt >= len(candidates) and misread is not None:
                self.scrambled.append((node, misread))
            step_shape = tuple(1 if index == axis else length for index, length in enumerate(source.shape))
            if len(axes) > 1:
                rest = {**node.arguments, "self": self._reshaped(summed, step_shape, node.origin)}
                summed = self._add(replace(node, arguments=rest))
            factor = (1 if node.op == "sum" else 1 / self.steps) / self.unit
            return self._scaled(self._reshaped(summed, node.shape, node.origin), factor, node.origin)
        return None

    def _site(self, members: list[WeightedNode], count: int) -> Node:
        node, stride = members[0].node, members[0].stride
        name = node.arguments["module"]
        if count != self.steps or not all(math.isclose(term.weight, self.unit) for term in members):
            raise Unfoldable(node, f"the output does not count each of {name}'s {self.steps} steps once")
        place = None if stride is None else time_axis(node.shape, stride, self.steps)
        # An image that is T pixels wide must not pass for T steps.
        if stride is not None and (name in self._looped or place is None or place[0] != self.axis):
            raise Unfoldable(node, f"the output sums {name}'s spikes over another axis than time's")
        current = self.total([WeightedNode(term.node.arguments["current"], self.unit, stride) for term in members])
        shape = one_step(node, stride, self.steps)
        if place is not None and shape[place[0]] == 1:
            current = self._reshaped(current, shape[: place[0]] + shape[place[0] + 1 :], node.origin)
        current = self._scaled(current, self.gains[name], node.origin)
        spikes = self._call("relu", aten.relu.default, current.shape, node.origin, self=current)
        calls = tuple(term.node.arguments["call"] for term in members)
        self.sites.append(NeuronLayer(name, calls, stride, self.gains[name], current, spikes))
        return self._reshaped(spikes, shape, node.origin)

    def _encoder(self, members: list[WeightedNode], encoder: Encoder) -> Node:
        """Random spikes stand for their rate."""
        node, stride = members[0].node, members[0].stride
        at = stride if encoder.source.size == node.size else None
        share = 1 / (len(members) * (1 if at is None else self.steps))
        values = self.total(
            [WeightedNode(encoded_values(t.node, self.graph) or encoder.source, share, at) for t in members]
        )
        self.encoded.append(values.arguments["self"] if values.op == "reshape" else values)
        rate = self._scaled(values, encoder.gain, node.origin)
        if encoder.offset:
            rate = self._call("add", aten.add.Tensor, rate.shape, node.origin, self=rate, other=encoder.offset, alpha=1)
        return self._reshaped(rate, one_step(node, stride, self.steps), node.origin)

    def _over_time(self, term: WeightedNode) -> Node:
        """An input or a constant that has a time axis of its own."""
        assert term.stride is not None
        origin, shape = term.node.origin, (term.node.size // self.steps // term.stride, self.steps, term.stride)
        spread = self._reshaped(self._copy(term.node), shape, origin)
        summed = self._call("sum", aten.sum.dim_IntList, (shape[0], shape[2]), origin, self=spread, dim=[1])
        return self._scaled(
            self._reshaped(summed, one_step(term.node, term.stride, self.steps), origin), term.weight, origin
        )

    def _copy(self, node: Node) -> Node:
        key = ("copy", self._signature(node) if node.kind != "constant" else node)
        if key not in self._done:
            self._done[key] = self._add(replace(node, arguments=map_nodes(node.arguments, self._copy)))
        return self._done[key]

    def _add(self, node: Node) -> Node:
        self.nodes.append(replace(node, index=len(self.nodes), tracked=True))
        return self.nodes[-1]

    def _call(
        self, op: str, function: Callable[..., Any], shape: tuple[int, ...], origin: Origin, /, **arguments: Any
    ) -> Node:
        return self._add(Node("port", op, kind_of(op, function), shape, True, function, arguments, origin=origin))

    def _sum(self, left: Node, right: Node, origin: Origin) -> Node:
        shape = tuple(torch.broadcast_shapes(left.shape, right.shape))
        return self._call("add", aten.add.Tensor, shape, origin, self=left, other=right, alpha=1)

    def _scaled(self, node: Node, factor: float, origin: Origin | None) -> Node:
        if factor != 1 and node.op == "mul" and isinstance(node.arguments["other"], float):
            node, factor = node.arguments["self"], factor * node.arguments["other"]
        if math.isclose(factor, 1, rel_tol=1e-6):
            return node
        return self._call("mul", aten.mul.Tensor, node.shape, origin or node.origin, self=node, other=factor)

    def _reshaped(self, node: Node, shape: tuple[int, ...], origin: Origin) -> Node:
        while node.op == "reshape" and node.shape != shape:
            node = node.arguments["self"]
        if node.shape == shape:
            return node
        return self._call("reshape", aten.reshape.default, shape, origin, self=node, shape=list(shape))


def _inner(source: Node) -> int:
    return math.prod(source.shape[2:])


def is_linear(node: Node, graph: Graph) -> bool:
    """In the operands that change from step to step."""
    varying = [source for source in node.inputs if source not in graph.static]
    if node.kind in ("matmul", "convolution") or node.op == "mul":
        return len(varying) <= 1
    if node.op == "div":
        return varying == [node.arguments["self"]]
    return node.kind in ("move", "resize") or "avg_pool" in node.op or node.op in ("sum", "mean", "neg")
