"""A kernel that one side normalises before using it, and the other uses as it is."""

from __future__ import annotations

from portproof.align.alignment import Diagnosis
from portproof.align.structure import Structure
from portproof.align.units import Unit
from portproof.causes.grafting import Difference
from portproof.graph.node import ancestry

_ADDING = {
    "weight norm": "Wrap the layer in nn.utils.parametrizations.weight_norm.",
    "spectral norm": "Wrap the layer in nn.utils.parametrizations.spectral_norm.",
    "weight standardisation": "Subtract each filter's mean from it and divide by its deviation, in forward.",
}


def explain(difference: Difference) -> Diagnosis | None:
    alignment = difference.segment.alignment
    for node in difference.ours.having("matmul", "convolution"):
        unit = alignment.port.owner.get(node)
        if unit is None or unit.kind != "linear" or unit not in alignment.pairer.partners:
            continue
        partner = alignment.pairer.partners[unit][0].reference
        ours, theirs = _normalisation(alignment.port, unit), _normalisation(alignment.reference, partner)
        if bool(ours) == bool(theirs):
            continue
        does = [f"applies {name} to its kernel" if name else "uses its kernel as it is" for name in (ours, theirs)]
        if ours:
            cause, problem = "extra-layer", f"The port has {ours} that the reference lacks: {{layers}}."
        else:
            cause, problem = "missing-layer", f"The reference has {theirs} that the port lacks, at {{layers}}."
        fix = "Remove it: the layer would learn differently." if ours else _ADDING[theirs]
        return Diagnosis(cause, problem, fix, does[0], does[1], (unit.site,), (partner.site,), alike=ours or theirs)
    return None


def _normalisation(side: Structure, unit: Unit) -> str:
    steps = ancestry(item for item in unit.site.inputs if item is not unit.operand)[0]
    if any(node.kind == "matmul" for node in steps):
        # A product of two learnt matrices is a factorisation; a power iteration keeps its vectors as state.
        is_iterated = any(node.kind == "weight" and not side.is_trainable(node) for node in steps)
        return "spectral norm" if is_iterated and any(node.op in ("div", "reciprocal") for node in steps) else ""
    if any(node.op in ("mean", "var", "std", "var_mean", "std_mean") or node.kind == "norm" for node in steps):
        return "weight standardisation"
    return "weight norm" if any(node.kind == "reduce" or "weight_norm" in node.op for node in steps) else ""
