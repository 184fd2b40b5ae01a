"""Sums over time, as weighted bundles of recorded nodes, and where time lies in a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from portproof.ir.node import Graph, Node, Origin
from portproof.ir.vocabulary import number_in


@dataclass(frozen=True)
class Clock:
    steps: int
    unit: float  # the weight of one step in what the reference's activation is held to: 1, or 1 / steps
    axis: int  # of time, in the input of a neuron that takes every step at once


class Unfoldable(Exception):
    """A sum over time can't be followed back through this node."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node
        self.outputs: list[Node] = []  # of the graph that was being folded


class Scrambled(Unfoldable):
    """This node lays time out in another order than its readers assume."""


@dataclass(frozen=True)
class WeightedNode:
    """`weight` times a node; with a `stride`, summed over the steps that it holds that many elements apart."""

    node: Node
    weight: float
    stride: int | None = None
    scaled_at: Origin | None = None  # the last operation that changed the weight
    added_at: Origin | None = None


def time_axis(shape: tuple[int, ...], stride: int, steps: int) -> tuple[int, int] | None:
    """The axis that holds time, and how many of its entries make one step."""
    for axis in range(len(shape)):
        inner = math.prod(shape[axis + 1 :])
        if inner and stride % inner == 0 and shape[axis] % (steps * stride // inner) == 0:
            return axis, stride // inner
    return None


def stride_at(shape: tuple[int, ...], axis: int, entries: int) -> int:
    return entries * math.prod(shape[axis + 1 :])


def one_step(node: Node, stride: int | None, steps: int) -> tuple[int, ...]:
    """The node's shape with time of length 1."""
    if stride is None:
        return node.shape
    place = time_axis(node.shape, stride, steps)
    if place is None:
        return (node.size // steps,)
    return tuple(length // steps if axis == place[0] else length for axis, length in enumerate(node.shape))


def stride_in(operand: Node, node: Node, stride: int, steps: int) -> int | None:
    """Where time lies in an operand, given where it lies in the result; None if it is broadcast over time."""
    if operand.size == node.size and node.op in ("reshape", "squeeze", "unsqueeze", "detach"):
        return stride
    place = time_axis(node.shape, stride, steps)
    if place is None:
        raise Scrambled(node, "time is spread over several axes")
    axis, entries = place
    rank, arguments = len(node.shape), node.arguments
    if node.kind == "elementwise" or node.op == "expand":
        axis += len(operand.shape) - rank
        if axis < 0 or operand.shape[axis] == 1:
            return None
    elif node.op == "permute":
        axis = arguments["dims"][axis] % rank
    elif node.op in ("transpose", "t"):
        first, second = arguments.get("dim0", 0) % rank, arguments.get("dim1", 1) % rank
        axis = {first: second, second: first}.get(axis, axis)
    elif len(operand.shape) != rank and operand.shape[: axis + 1] != node.shape[: axis + 1]:
        axis += len(operand.shape) - rank
    if not 0 <= axis < len(operand.shape) or operand.shape[axis] != node.shape[place[0]]:
        raise Unfoldable(node, f"`{node.origin.call}` works across the time steps")
    return stride_at(operand.shape, axis, entries)


def expanded(terms: list[WeightedNode], graph: Graph, steps: int) -> list[WeightedNode]:
    """The same sum with every addition and constant factor multiplied out, each node once, in the order written."""
    total: dict[tuple[Node, int | None], WeightedNode] = {}
    pending = terms[::-1]
    while pending:
        term = pending.pop()
        parts = list(_parts(term, graph, steps))
        pending += parts[::-1]
        if not parts and not _is_zero(term):
            known = total.get((term.node, term.stride))
            total[term.node, term.stride] = replace(known, weight=known.weight + term.weight) if known else term
    return [term for term in total.values() if term.weight]


def _is_zero(term: WeightedNode) -> bool:
    return term.weight == 0 or number_in(term.node) == 0


def _number(argument: Any) -> float | None:
    return float(argument) if isinstance(argument, bool) else number_in(argument)


def _parts(term: WeightedNode, graph: Graph, steps: int) -> Iterator[WeightedNode]:
    node = term.node
    arguments: Mapping[str, Any] = node.arguments

    def part(operand: Node, factor: float, **where: Origin) -> WeightedNode:
        stride = None if term.stride is None else stride_in(operand, node, term.stride, steps)
        repeats = steps if term.stride is not None and stride is None else 1
        return replace(term, node=operand, weight=term.weight * factor * repeats, stride=stride, **where)

    left, right = arguments.get("self"), arguments.get("other")
    if node.op in ("add", "sub") and node not in graph.static and isinstance(left, Node):
        if isinstance(right, Node):
            yield part(left, 1, **({} if left not in graph.static else {"added_at": node.origin}))
            yield part(right, arguments.get("alpha", 1) * (1 if node.op == "add" else -1), added_at=node.origin)
        elif right == 0:  # as Python's sum() starts
            yield part(left, 1)
    elif node.op in ("mul", "div") and not arguments.get("rounding_mode"):
        if node.op == "mul" and _number(left) is not None:
            left, right = right, left
        factor = _number(right)
        if isinstance(left, Node) and left.is_float and factor is not None and (factor or node.op == "mul"):
            where = {} if factor == 1 else {"scaled_at": node.origin}
            yield part(left, factor if node.op == "mul" else 1 / factor, **where)
    elif node.op == "detach" and isinstance(left, Node):
        yield part(left, 1)
