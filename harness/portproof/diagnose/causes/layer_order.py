"""layer-order: the same operations in another order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from portproof.diagnose import ways
from portproof.diagnose.editing import port_nodes, reference_nodes
from portproof.diagnose.grafting import Difference
from portproof.ir.code import in_words, spelling
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "neg", "cast"})


def propose(segment: Segment) -> Iterator[Diagnosis]:
    theirs = tuple(node for node in reference_nodes(segment, "elementwise") if _is_activation(node))[-1:]
    own = port_nodes(segment, "elementwise") if theirs else []
    for node in own:
        now = segment.now(node)
        for inner in (item for item in now.inputs if item in own):
            before = segment.now(inner)
            if _is_sum(now) and _is_activation(before):
                edit = before.rewired({before.inputs[0]: now.rewired({inner: before.inputs[0]})})
                yield _worded(before, (inner, node), theirs, {node: edit}, is_early=True)
                if inner is now.inputs[0] and (both := _unactivated(segment, now)):
                    edit = before.rewired({before.inputs[0]: now.rewired(both)})
                    yield _worded(before, (inner, node), theirs, {node: edit}, is_early=True, on_both=True)
            elif _is_activation(now) and _is_sum(before):
                for part in before.inputs:
                    edit = before.rewired({part: now.rewired({inner: part})})
                    yield _worded(now, (node, inner), theirs, {node: edit}, is_early=False)
                edit = before.rewired({part: now.rewired({inner: part}) for part in before.inputs})
                yield _worded(now, (node, inner), theirs, {node: edit}, is_early=False, on_both=True)


def _unactivated(segment: Segment, total: Node) -> dict[Node, Node]:
    """What each part of a sum is before its activation, if both have the same one."""
    first, second = parts = [segment.now(item) for item in total.inputs]
    is_alike = first.op == second.op and all(map(_is_activation, parts))
    return {item: segment.now(item).inputs[0] for item in total.inputs if is_alike}


def _is_sum(node: Node) -> bool:
    return node.op == "add" and [item.shape for item in node.inputs] == [node.shape] * 2


def _is_activation(node: Node) -> bool:
    return node.kind == "elementwise" and node.is_float and len(node.inputs) == 1 and node.op not in _ARITHMETIC


def _worded(
    activation: Node,
    blamed: tuple[Node, ...],
    theirs: tuple[Node, ...],
    patches: dict[Node, Node],
    is_early: bool,
    on_both: bool = False,
) -> Diagnosis:
    name = spelling(activation)
    does = (f"{f'{name}(x)' if on_both else 'x'} + {name}(y)", f"{name}(x + y)")[:: 1 if is_early else -1]
    problem = f"The activation comes {'before' if is_early else 'after'} the sum in {{layers}}, unlike the reference's."
    fix = f"Write {does[1]}."
    own = ways.moved(activation, blamed[1], None) if is_early and not on_both else {}
    return Diagnosis(
        "layer-order", problem, fix, does[0], does[1], blamed, theirs, patches, True, group=fix, line="call", ways=own
    )


def explain(difference: Difference) -> Diagnosis | None:
    ours, theirs = difference.ours.signature, difference.theirs.signature
    if ours == theirs or Counter(ours) != Counter(theirs) or not difference.has_same_inputs:
        return None
    fix = f"Apply them in the reference's order: {in_words(difference.theirs.steps)}."
    return Diagnosis("layer-order", "The same operations come in another order in {layers}.", fix, line="call")
