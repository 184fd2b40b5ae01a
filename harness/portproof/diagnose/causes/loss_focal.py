"""loss-formula, in a focal loss: the weight (1 - p) ** gamma is missing, or is made from another probability."""

from __future__ import annotations

from portproof.diagnose.grafting import Difference, Part
from portproof.ir.code import number
from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis

_PROBABILITIES = ("exp", "sigmoid", "_softmax")


def _weight(part: Part) -> Node | None:
    """A power of one minus a probability."""
    for node in part.having("pow", "square"):
        base = node.inputs[0]
        one = base.arguments.get({"rsub": "other", "sub": "self"}.get(base.op, ""))
        sources = ancestry([base], lambda each: each.op in _PROBABILITIES or each.kind in ("matmul", "convolution"))[1]
        if number_in(one) == 1 and any(each.op in _PROBABILITIES for each in sources):
            return node
    return None


def _words(weight: Node | None, other: Node | None) -> str:
    if weight is None:
        return "has no focal weight"
    words = f"weights by (1 - p) ** {number(number_in(weight.arguments.get('exponent', 2)) or 0)}"
    if other is None or other.size == weight.size:
        return words
    return words + (", with each class's own p" if weight.size > other.size else ", with one p for each sample")


def explain(difference: Difference) -> Diagnosis | None:
    ours, theirs = _weight(difference.ours), _weight(difference.theirs)
    does = _words(ours, theirs), _words(theirs, ours)
    if does[0] == does[1]:
        return None
    problem = "The focal weight differs from the reference's in {layers}."
    blamed = (*filter(None, [ours]), *difference.ours.steps[::-1])
    return Diagnosis("loss-formula", problem, "", *does, blamed, tuple(filter(None, [theirs])), line="call")
