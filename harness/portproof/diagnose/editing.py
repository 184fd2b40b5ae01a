"""What every cause needs to propose an edit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch

from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

# A cause reads a failing segment and proposes diagnoses. One counts only once its patches have been tried.
Cause = Callable[[Segment], Iterator[Diagnosis]]


def port_nodes(segment: Segment, *kinds: str) -> list[Node]:
    """The port's own operations of these kinds; those that an earlier fix brought in are not the user's."""
    nodes = (node for node in segment.port if node.side == segment.now(node).side == "port")
    return [node for node in nodes if not kinds or segment.now(node).kind in kinds]


def reference_nodes(segment: Segment, *kinds: str) -> list[Node]:
    return [node for node in segment.reference if node.kind in kinds]


def applied(function: Callable[..., torch.Tensor], like: Node, *tensors: Node) -> Node:
    """A node that calls `function` on these nodes' values, and stands where `like` does."""

    def call(**arguments: torch.Tensor) -> torch.Tensor:
        return function(*arguments.values())

    arguments = {f"tensor_{position}": tensor for position, tensor in enumerate(tensors)}
    return Node("port", "edit", "other", like.shape, True, call, arguments, tracked=like.tracked, origin=like.origin)


def reader_of(node: Node, among: Iterable[Node]) -> Node | None:
    return next((other for other in among if node in other.inputs), None)
