"""norm-epsilon: another constant keeps a normalisation from dividing by zero."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from portproof.diagnose import ways
from portproof.diagnose.editing import port_nodes
from portproof.diagnose.grafting import Difference, epsilons
from portproof.diagnose.ways import Ways
from portproof.ir.code import in_words, number
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.source import reading
from portproof.source.edits import Replace


def propose(segment: Segment) -> Iterator[Diagnosis]:
    current = {segment.now(node): node for node in port_nodes(segment)}
    for now, name, ours in epsilons(list(current)):
        for other, _, theirs in epsilons(segment.reference):
            if abs(ours - theirs) > 1e-6 * theirs:
                held, node, wanted = now.arguments[name], current[now], number(theirs)
                yield Diagnosis(
                    "norm-epsilon",
                    f"The epsilon is {number(ours)} in {{layers}}; the reference's is {wanted}.",
                    f"Use eps={wanted}." if name == "eps" else f"Use {wanted} for {number(ours)}.",
                    f"epsilon {number(ours)}",
                    f"epsilon {wanted}",
                    (node,),
                    (other,),
                    {node: now.changed(**{name: held.holding(theirs) if isinstance(held, Node) else theirs})},
                    confirmed=True,
                    group=f"{name} {wanted}",
                    ways=_mended(node, wanted),
                )


def _mended(node: Node, wanted: str) -> Ways:
    at = ways.call_of(node)
    call = reading.syntax(at)
    if node.origin.stock or not (isinstance(call, ast.BinOp) or reading.called(call).startswith("clamp")):
        return {**ways.setting(node, eps=wanted), **ways.attribute(node, "eps", wanted, ways.class_of_norm(node))}
    operands = (
        [call.right, call.left] if isinstance(call, ast.BinOp) else [*call.args, *(k.value for k in call.keywords)]
    )  # type: ignore[union-attr]
    written = next(filter(None, (ways.literal(node, operand, wanted) for operand in operands)), {})
    return {**written, ways.WHERE_USED: [Replace(reading.read(at.file).place(operands[0]), wanted)]} if at else {}


def explain(difference: Difference) -> Diagnosis | None:
    parts = (difference.ours, difference.theirs)
    if not all(part.steps for part in parts) or any(part.having("reduce", "norm", "pool") for part in parts):
        return None
    if not any(list(epsilons(part.nodes)) for part in parts):
        return None
    return Diagnosis("norm-epsilon", "The epsilon is applied differently in {layers}.", group=in_words(parts[0].steps))
