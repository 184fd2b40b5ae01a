"""Rewrite rules: a pattern of nodes, what takes its place, and the one matcher that applies them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from portproof.ir.node import Node
from portproof.ir.vocabulary import kind_of

aten = torch.ops.aten
Captures = dict[str, Any]
_COMMUTATIVE = frozenset({"add", "mul"})


class Pattern:
    """A node of one of these operations (of any, if none is given) whose arguments match.

    An argument's pattern is another Pattern, or a value that it must equal. A name that is captured twice must be
    the same node. The two operands of a sum or a product match in either order.
    """

    def __init__(
        self, /, *ops: str, name: str = "", where: Callable[[Node], bool] = lambda node: True, **arguments: Any
    ) -> None:
        self.ops, self._name, self._where, self._arguments = ops, name, where, arguments

    def matches(self, node: Any, captures: Captures) -> Iterator[Captures]:
        if not isinstance(node, Node) or (self.ops and node.op not in self.ops) or not self._where(node):
            return
        if self._name and captures.get(self._name, node) is not node:
            return
        given = node.arguments
        commutes = node.op in _COMMUTATIVE and given.get("alpha", 1) == 1 and "other" in given
        for order in (given, {**given, "self": given["other"], "other": given["self"]}) if commutes else (given,):
            found = [{**captures, self._name: node} if self._name else captures]
            for key, wanted in self._arguments.items():
                if isinstance(wanted, Pattern):
                    found = [wider for each in found for wider in wanted.matches(order.get(key), each)]
                elif order.get(key) != wanted:
                    found = []
            yield from found


@dataclass(frozen=True)
class Maker:
    """Makes a replacement's nodes. They take the origin of the node that they replace, so findings keep its line."""

    root: Node
    keep: Callable[[Node], Node]  # puts a node into the graph, in normal form

    def __call__(self, function: Any, shape: Sequence[int], /, **arguments: Any) -> Node:
        op = function.__name__.partition(".")[0]
        fields: dict[str, Any] = {"function": function, "arguments": arguments, "result": None}
        return self.keep(replace(self.root, op=op, kind=kind_of(op, function), shape=tuple(shape), **fields))

    def _pointwise(self, function: Any, left: Node, right: Node | float, **more: Any) -> Node:
        shape = np.broadcast_shapes(left.shape, right.shape if isinstance(right, Node) else ())
        return self(function, shape, self=left, other=right, **more)

    def add(self, left: Node, right: Node | float, alpha: float = 1) -> Node:
        return left if alpha == 0 else self._pointwise(aten.add.Tensor, left, right, alpha=alpha)

    def mul(self, left: Node, right: Node | float) -> Node:
        return left if right == 1 else self._pointwise(aten.mul.Tensor, left, right)

    def div(self, left: Node, right: Node) -> Node:
        return self._pointwise(aten.div.Tensor, left, right)

    def matmul(self, left: Node, right: Node) -> Node:
        function = aten.bmm.default if len(left.shape) == 3 else aten.mm.default
        return self(function, (*left.shape[:-1], right.shape[-1]), self=left, mat2=right)

    def reshape(self, source: Node, *shape: int) -> Node:
        rest = source.size // max(math.prod(length for length in shape if length >= 0), 1)
        lengths = [rest if length < 0 else length for length in shape]
        return self(aten.reshape.default, lengths, self=source, shape=lengths)

    def to_last(self, source: Node, axis: int) -> Node:
        order = [*(each for each in range(len(source.shape)) if each != axis), axis]
        if order == sorted(order):
            return source
        return self(aten.permute.default, [source.shape[each] for each in order], self=source, dims=order)


Replacement = Callable[..., Node | None]


class Rules:
    """A replacement is called with a Maker, and with the captures and the root's arguments that it names.

    It returns None to decline, before it has made any node.
    """

    def __init__(self) -> None:
        self._by_op: dict[str, list[tuple[Pattern, Replacement, list[str]]]] = {}

    def __call__(self, pattern: Pattern) -> Callable[[Replacement], Replacement]:
        def register(replacement: Replacement) -> Replacement:
            names = list(inspect.signature(replacement).parameters)[1:]
            for op in pattern.ops:
                self._by_op.setdefault(op, []).append((pattern, replacement, names))
            return replacement

        return register

    def apply(self, node: Node, keep: Callable[[Node], Node]) -> Node | None:
        """What takes the place of a node whose inputs are in normal form; None if it is in normal form too."""
        for pattern, replacement, names in self._by_op.get(node.op, ()):
            for captures in pattern.matches(node, {}):
                offered = {**node.arguments, "node": node, **captures}
                if (found := replacement(Maker(node, keep), **{name: offered[name] for name in names})) is not None:
                    return found
        return None
