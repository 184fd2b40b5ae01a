"""What must hold of every recorded graph."""

from __future__ import annotations

from collections.abc import Iterator

from portproof.ir.node import Graph, Node
from portproof.ir.normal_form import rule


def problems(graph: Graph) -> Iterator[str]:
    """One line for each node that breaks a promise which later stages rely on."""
    seen: set[Node] = set()
    last = -1
    for node in graph.nodes:
        if node.index <= last:
            yield f"{node} is out of order"
        if late := [item for item in node.inputs if item not in seen]:
            yield f"{node} reads {late[0]}, which does not come before it"
        if node.is_leaf == (node.function is not None):
            yield f"{node} must be a leaf or have a function, and not both"
        if not node.is_leaf and node.origin.number < 0:
            yield f"{node} has no origin"
        if rule.apply(node, lambda made: made) is not None:
            yield f"{node} is not in normal form"
        seen.add(node)
        last = node.index
    for name, node in (*graph.outputs.items(), *graph.updated.items()):
        if node not in seen:
            yield f'the result "{name}" is not in the graph'
