"""loss-scale, by sample: one side divides each sample's loss by its length, as F.ctc_loss does unless told."""

from __future__ import annotations

from collections.abc import Iterator

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, first_of_loss, outside_model
from portproof.diagnose.grafting import Difference
from portproof.ir.node import Graph, Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.source.edits import Edit, Replace

_DOES = ("divides each sample's loss by its length", "does not divide by a length")


def _is_by_length(node: Node, graph: Graph) -> bool:
    """A length is a whole number for each sample, which comes from the labels or is given as a constant."""
    divisor = node.arguments.get("other") if node.op == "div" else None
    if not isinstance(divisor, Node) or divisor.size == 1 or divisor.size not in divisor.shape:
        return False
    return divisor in graph.masks or (divisor.kind == "constant" and bool((divisor.value % 1 == 0).all()))


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for node in (node for node in outside_model(segment) if _is_by_length(node, segment.alignment.port.graph)):
        at = ways.settings_of(node)
        edits: list[Edit]
        if node.origin.call == "ctc_loss":
            problem = 'With reduction="mean", the default, ctc_loss divides each loss by the length of its labels.'
            fix, call = 'Pass reduction="none", and take .mean() of the result.', ways.call_of(node)
            edits = [ways.argument(at, "reduction", '"none"'), Replace(call, "$it.mean()")] if at and call else []
        else:
            problem, fix = (
                "Each sample's loss is divided by its length, and the reference's is not.",
                "Leave the division out.",
            )
            edits = [Replace(at, "$0")] if at else []
        patches = {node: applied(lambda each: each, node, segment.now(node).arguments["self"])}
        own = {"undivided": edits} if edits else {}
        yield Diagnosis(
            "loss-scale", problem, fix, *_DOES, (node,), first_of_loss(segment), patches, True, line="call", ways=own
        )


def explain(difference: Difference) -> Diagnosis | None:
    """Only the reference divides, and the sides differ in nothing else."""
    ours, theirs = difference.ours, difference.theirs
    divisions = [node for node in theirs.steps if _is_by_length(node, theirs.side.graph)]
    others = [node for node in (*ours.steps, *theirs.steps) if node not in divisions and node.kind != "reduce"]
    if not divisions or others:
        return None
    problem = "The reference divides each sample's loss by its length, and the port does not."
    fix = "Divide each sample's loss by its length before the mean over the batch."
    return Diagnosis("loss-scale", problem, fix, *_DOES[::-1], counterparts=tuple(divisions), line="call")
