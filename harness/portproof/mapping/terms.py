"""Loss terms: each side's total as a weighted sum, and which addends stand for each other."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from portproof.ir.node import Graph, Node, ancestry
from portproof.ir.replay import ReplayError
from portproof.ir.vocabulary import number_in, operation
from portproof.mapping.alignment import Goal, result_of
from portproof.mapping.layout import Layout
from portproof.mapping.matching import ROUNDING
from portproof.mapping.sweep import Sweep

_AFTER_ALL = 10**9  # the index of a node that is added to the reference's graph


@dataclass(frozen=True)
class Addend:
    node: Node
    factor: float
    weighted_at: Node  # the operation that applies the factor, or else the one that adds the term in


def addends(node: Node, stops: Collection[Node], factor: float = 1.0, at: Node | None = None) -> Iterator[Addend]:
    given = node.arguments
    inside = [item for item in node.inputs if number_in(item) is None]
    constant = number_in(given.get("other"))
    if node in stops or node.is_leaf or (any(item.size != 1 for item in node.inputs) and not _sums_scalars(node)):
        yield Addend(node, factor, at or node)
    elif node.op in ("add", "sub") and (isinstance(given["other"], Node) or constant == 0):
        sign = (1 if node.op == "add" else -1) * given["alpha"]
        for item, scale in ((given["self"], 1), (given["other"], sign)):
            if number_in(item) != 0:
                yield from addends(item, stops, factor * scale, at if factor != 1 else node)
    elif node.op == "mul" and len(inside) == 1 and (scale := constant or number_in(given["self"])) is not None:
        yield from addends(inside[0], stops, factor * scale, node)
    elif node.op == "div" and constant and given.get("rounding_mode") is None:
        yield from addends(given["self"], stops, factor / constant, node)
    elif _sums_scalars(node):
        parts = node.inputs[0].arguments["tensors"]
        for part in parts:
            yield from addends(part, stops, factor / (len(parts) if node.op == "mean" else 1), at or node)
    elif node.op in ("reshape", "squeeze", "unsqueeze", "sum", "mean"):
        yield from addends(node.inputs[0], stops, factor, at)
    else:
        yield Addend(node, factor, at or node)


def _sums_scalars(node: Node) -> bool:
    joined = node.inputs[0] if node.op in ("sum", "mean") else None
    return joined is not None and joined.op in ("stack", "cat") and all(part.size == 1 for part in joined.inputs)


class Terms:
    """Gives a sweep its goals: addends paired by name, then by value, then by dataflow."""

    def __init__(self, port: Graph, reference: Graph) -> None:
        self._port, self._reference = port, reference
        self.shared = [name for name in reference.outputs if name in port.outputs and name != "total"]
        self._ours, self._theirs = (
            list(addends(graph.outputs["total"], {graph.outputs[name] for name in self.shared}))
            for graph in (port, reference)
        )
        self._goals: dict[object, Goal] = {}
        self.parts: dict[Node, tuple[Sequence[Addend], Sequence[Addend]]] = {}  # by a goal's end
        self.only_port: list[Addend] = []
        self.only_reference: list[Addend] = []

    def __call__(self, sweep: Sweep) -> list[Goal]:
        ours, theirs, goals, unsettled = list(self._ours), list(self._theirs), [], []
        for name in self.shared:
            nodes = (self._port.outputs[name], self._reference.outputs[name])
            left, right = (
                [each for each in side if each.node is node] for side, node in zip((ours, theirs), nodes, strict=True)
            )
            if left and right:
                ours, theirs = _without(ours, left), _without(theirs, right)
                if _agree(sweep, left, right):
                    goals.append(self._goal(left, right))
                else:
                    unsettled.append((left, right))
            elif not left and not right:  # reported, but no part of the total
                left, right = ([Addend(node, 1.0, node)] for node in nodes)
                goals.append(self._goal(left, right, f"reported {name}"))
        for addend in list(ours):
            if equal := [each for each in theirs if _agree(sweep, [addend], [each])][:1]:
                ours, theirs = _without(ours, [addend]), _without(theirs, equal)
                goals.append(self._goal([addend], equal))
        # The same sum may be cut into terms in another way.
        rest = [[*side, *(each for pair in unsettled for each in pair[n])] for n, side in enumerate((ours, theirs))]
        if all(rest) and _agree(sweep, *rest):
            self.only_port, self.only_reference = [], []
            return [*goals, self._goal(rest[0], rest[1])]
        groups, self.only_port, self.only_reference = self._by_dataflow(sweep, ours, theirs)
        return [*goals, *(self._goal(left, right) for left, right in (*unsettled, *groups))]

    def _by_dataflow(
        self, sweep: Sweep, ours: list[Addend], theirs: list[Addend]
    ) -> tuple[list[tuple[list[Addend], list[Addend]]], list[Addend], list[Addend]]:
        held = {cut.reference for cut in sweep.cuts.values()}
        sources = {each: self._sources(each, sweep.cuts, self._port) for each in ours}
        sources = {
            each: {sweep.cuts[s].reference if s in sweep.cuts else s for s in found} for each, found in sources.items()
        }
        sources |= {each: self._sources(each, held, self._reference) for each in theirs}

        def likeness(left: Addend, right: Addend) -> float:
            return len(sources[left] & sources[right]) / max(len(sources[left] | sources[right]), 1)

        groups: list[tuple[list[Addend], list[Addend]]] = []
        penalties = [[each for each in side if sources[each] == {"weights"}] for side in (ours, theirs)]
        if all(penalties):
            groups.append((penalties[0], penalties[1]))
            ours, theirs = _without(ours, penalties[0]), _without(theirs, penalties[1])
        varying = [[each for each in side if sources[each] - {"weights"}] for side in (ours, theirs)]
        for left, right in sorted(((a, b) for a in varying[0] for b in varying[1]), key=lambda pair: -likeness(*pair)):
            if left in ours and right in theirs and (likeness(left, right) or len(varying[0]) == len(varying[1])):
                groups.append(([left], [right]))
                ours, theirs = _without(ours, [left]), _without(theirs, [right])
        for number, side in enumerate((ours, theirs)):
            for each in list(side):
                # A constant, or a further part of a term that reads the same tensors, belongs to that term.
                kin = [group for group in groups if any(sources[each] <= sources[terms[0]] for terms in group)]
                if kin and not _agree(sweep, *kin[-1]):
                    kin[-1][number].append(each)
                    side.remove(each)
        return groups, ours, theirs

    @staticmethod
    def _sources(addend: Addend, cuts: Collection[Node], graph: Graph) -> set[object]:
        if addend.node in graph.static:
            return {"weights"} if graph.static[addend.node] else set()
        found = ancestry([addend.node], lambda node: node in cuts or node.kind == "input" or node in graph.static)[1]
        return {node if node in cuts else node.name for node in found if node not in graph.static}

    def _goal(self, ours: Sequence[Addend], theirs: Sequence[Addend], name: str = "") -> Goal:
        key = (tuple(ours), tuple(theirs))
        if key not in self._goals:
            goal = Goal(name, result_of(summed(ours)), summed(theirs), lambda shape: [Layout.of(())])
            self._goals[key], self.parts[goal.end] = goal, key
        return self._goals[key]


def summed(parts: Sequence[Addend]) -> Node:
    aten = torch.ops.aten

    def added(node: Node) -> Node:
        return replace(node, index=_AFTER_ALL) if node.side == "reference" else node

    total = None
    for part in parts:
        # A total that the user left to us has no line, so the term's own stands in.
        like = replace(part.weighted_at if part.weighted_at.origin.places else part.node, shape=part.node.shape)
        node = added(operation("mul", aten.mul.Tensor, like, self=part.node, other=part.factor))
        total = node if total is None else added(operation("add", aten.add.Tensor, like, self=total, other=node))
    assert total is not None
    return total


def contribution(sweep: Sweep, parts: Sequence[Addend]) -> float:
    try:
        return sum(part.factor * float(sweep.value(part.node)) for part in parts)
    except ReplayError:
        return math.nan


def _agree(sweep: Sweep, ours: Sequence[Addend], theirs: Sequence[Addend]) -> bool:
    return math.isclose(contribution(sweep, ours), contribution(sweep, theirs), rel_tol=ROUNDING)


def _without(side: list[Addend], taken: Sequence[Addend]) -> list[Addend]:
    return [each for each in side if each not in taken]
