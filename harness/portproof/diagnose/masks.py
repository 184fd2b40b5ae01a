"""Masks: truth values from the inputs, or a fixed pattern, that hide some positions."""

from __future__ import annotations

from portproof.diagnose.grafting import Difference, Part, as_the_reference
from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

_SENSE = (
    "Check its bounds, and its sense: true means attend in scaled_dot_product_attention, and block in "
    "nn.MultiheadAttention. "
)


def explain(difference: Difference) -> Diagnosis | None:
    segment, reader = difference.segment, difference.site.reader or difference.site.node
    ours, theirs = (_applying(segment, part, part.dynamic) for part in (difference.ours, difference.theirs))
    if not (ours or theirs or difference.site.node in segment.alignment.port.graph.masks):
        return None
    if all(_scales_numbers(segment, part) for part in (difference.ours, difference.theirs)):
        return None
    tests = [node for node in (*ours, *theirs) if node.op in ("ne", "eq")]
    if not reader.origin.in_model and all(number_in(node.arguments["other"]) is None for node in tests):
        return None  # labels in a loss are no mask
    # A mask that hides too little is mended by adding the reference's before it.
    ours = ours or (_applying(segment, difference.ours, [reader]) if reader.index >= 0 else [])
    if bool(ours) == bool(theirs):
        problem = "The mask hides other positions than the reference's does in {layers}."
    elif ours:
        problem = "A mask is applied in {layers}, but not in the reference."
    else:
        problem = "The reference's mask is not applied in {layers}."
    fix = _SENSE * bool(ours and theirs and reader.origin.in_model) + as_the_reference(difference.theirs)
    blamed = (*ours[:1], *_tests_behind(difference.ours, ours)[:1], *ours[1:])
    return Diagnosis("mask", problem, fix, blamed=blamed, line="call", alike=problem)


def _scales_numbers(segment: Segment, part: Part) -> bool:
    """Integers times a table, as in the embedding of a time step, are no mask."""
    graph = part.side.graph
    products = [node for node in part.having("mul", "div") if not graph.masks.isdisjoint(node.inputs)]
    tables = [item for node in products for item in node.inputs if item in graph.static and item.is_float]
    return any(len(segment.value(table).unique()) > 2 for table in tables)


def _tests_behind(part: Part, applying: list[Node]) -> list[Node]:
    """The comparisons and the fixed patterns that a mask is made of."""
    graph = part.side.graph
    given = [item for node in applying for item in node.inputs if item in graph.masks or item in graph.static]
    made = ancestry(given, lambda node: node not in graph.masks and node not in graph.static)[0]
    tests = [node for node in made if node.op in ("lt", "le", "gt", "ge", "eq", "ne") and node not in applying[:1]]
    return tests or [node for node in made if node.origin.made_at and node.size > 1 and node.kind == "constant"]


def _applying(segment: Segment, part: Part, nodes: list[Node]) -> list[Node]:
    """The operations among `nodes` that compute or apply a mask."""
    elementwise = [node for node in nodes if node.kind == "elementwise"]
    return [node for node in elementwise if any(_is_mask(segment, part, item) for item in node.inputs)]


def _is_mask(segment: Segment, part: Part, node: Node) -> bool:
    graph = part.side.graph
    if node in graph.masks:
        # As in where(x > 0, ...), a test of an activation is part of a formula.
        sources = ancestry([node], lambda item: item not in graph.masks)[1]
        return all(item in graph.static or item.kind == "input" for item in sources)
    leaves = graph.static.get(node)
    if leaves is None or any(leaf.kind == "draw" or part.side.is_trainable(leaf) for leaf in leaves):
        return False
    values = segment.value(node).unique()
    return len(values) == 2 and bool(((values == 0) | (values == 1) | (values < -999)).all())
