"""What every cause needs to patch a segment's replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from portproof.ir.node import Node
from portproof.mapping.segment import Segment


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


def outside_model(segment: Segment) -> list[Node]:
    return [node for node in port_nodes(segment) if not node.origin.in_model and node.index >= 0]


def first_of_loss(segment: Segment) -> tuple[Node, ...]:
    return tuple(reference_nodes(segment, "softmax", "loss", "elementwise", "reduce")[:1])
