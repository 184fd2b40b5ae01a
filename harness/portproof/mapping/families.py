"""Several layers of one side that together are one layer of the other: heads side by side, or products summed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import VIEWS
from portproof.mapping.elements import Elements, behind_views
from portproof.mapping.linking import Rows, Way, row_count
from portproof.mapping.mapping import Link, links_between
from portproof.mapping.matching import Cut
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit

OUTPUTS, INPUTS = 0, 1  # the axis of the kernel along which the members lie
_ORDERS = 6


@dataclass(frozen=True)
class Family:
    side: Structure
    members: tuple[Unit, ...]  # in the order in which they run
    axis: int

    def makes_up(self, whole: Unit, rows: Rows) -> bool:
        shapes = [member.kernel[0].shape for member in self.members]
        joined = list(shapes[0])
        joined[self.axis] = sum(shape[self.axis] for shape in shapes)
        return joined == [row_count(whole, rows), *whole.kernel[0].shape[1:]]

    def ways(self, whole: Unit, rows: Rows, cuts: Mapping[Node, Cut]) -> list[Way]:
        """Heads lie in the order in which they are joined. A sum has no order, so each is tried."""
        if self.axis == OUTPUTS:
            orders = [tuple(sorted(self.members, key=lambda member: _place_when_joined(self.side, member)))]
        else:
            orders = list(itertools.islice(itertools.permutations(self.members), _ORDERS))
            orders.sort(key=lambda order: -_inputs_in_place(order, whole, cuts))
        return [lambda order=order: list(self._links(order, whole, rows)) for order in orders]  # type: ignore[misc]

    def _links(self, order: tuple[Unit, ...], whole: Unit, rows: Rows) -> Iterator[Link]:
        is_port = order[0].site.side == "port"

        def part(held: list[Elements], *index: slice) -> list[Elements]:
            return [elements.arranged(lambda positions: positions[rows][index]) for elements in held]

        def linked(own: list[Elements], shared: list[Elements], **fields: object) -> Iterator[Link]:
            return links_between(own, shared, **fields) if is_port else links_between(shared, own, **fields)

        start, has_bias = 0, False
        for member in order:
            span = slice(start, start := start + member.kernel[0].shape[self.axis])
            yield from linked(member.kernel, part(whole.kernel, *[slice(None)] * self.axis, span))
            if self.axis == OUTPUTS:
                yield from linked(member.bias, part(whole.bias, span))
            elif has_bias and is_port:
                yield from linked(member.bias, part(whole.bias), factor=0.0, role="second")
            else:
                yield from linked(member.bias, part(whole.bias))
                has_bias = has_bias or bool(member.bias)


def families(side: Structure, unit: Unit) -> list[Family]:
    if not _is_plain(unit):
        return []
    found = [Family(side, _beside(side, unit), OUTPUTS), Family(side, _summed(side, unit), INPUTS)]
    return [family for family in found if len(family.members) > 1 and unit in family.members]


def _is_plain(unit: Unit) -> bool:
    return unit.kind == "linear" and not unit.leaves and len(unit.pieces) == 1


def _beside(side: Structure, unit: Unit) -> tuple[Unit, ...]:
    """The layers that read the same tensor, and whose results meet the same operations."""
    readers = side.reading.get(behind_views(unit.operand), []) if unit.operand else []
    alike = [each for each in readers if _is_plain(each) and each.kernel[0].shape[1:] == unit.kernel[0].shape[1:]]
    return tuple(each for each in alike if each is unit or _fate(side, each) == _fate(side, unit))


def _fate(side: Structure, unit: Unit) -> list[object]:
    node, steps = unit.end, list[object]()
    while len(steps) < 3 and (readers := side.graph.consumers[node]) and readers[0].op not in ("cat", "stack"):
        previous, node = node, readers[0]
        if node.kind != "move":
            steps.append((node.op, node.inputs.index(previous)))
    return steps


def _place_when_joined(side: Structure, unit: Unit) -> int:
    node = unit.end
    while readers := side.graph.consumers[node]:
        previous, node = node, readers[0]
        if node.op in ("cat", "stack"):
            return node.inputs.index(previous)
    return 0


def _inputs_in_place(order: tuple[Unit, ...], whole: Unit, cuts: Mapping[Node, Cut]) -> int:
    """How well these layers' inputs match the parts that are joined for the whole one, by value and by width."""

    def identity(node: Node) -> Node:
        base = behind_views(node)
        return behind_views(cuts[base].reference) if base in cuts else base

    joined = behind_views(whole.operand) if whole.operand else None
    if joined is None or joined.op != "cat":
        return 0
    return sum(
        2 * (member.operand is not None and identity(member.operand) is identity(part))
        + (member.kernel[0].shape[INPUTS] == part.shape[joined.arguments["dim"]])
        for member, part in zip(order, joined.arguments["tensors"], strict=False)
    )


def _summed(side: Structure, unit: Unit) -> tuple[Unit, ...]:
    """The layers whose results are added to this one's before anything else reads them."""
    consumers = side.graph.consumers

    def passes_on(node: Node) -> bool:
        return node.op in ("add", "repeat", "result") or node.op in VIEWS

    total = unit.end
    while len(consumers[total]) == 1 and passes_on(consumers[total][0]):
        total = consumers[total][0]
    ends = ancestry([total], lambda node: not passes_on(node) or (node is not total and len(consumers[node]) != 1))[1]
    found = [side.owner[node] for node in ends if node in side.owner]

    def others(each: Unit) -> tuple[int, ...]:
        return each.kernel[0].shape[:1] + each.kernel[0].shape[2:]

    alike = [each for each in found if _is_plain(each) and others(each) == others(unit)]
    return tuple(sorted(alike, key=lambda each: each.site.index))
