"""Weights that the two sides prepare differently before they use them."""

from __future__ import annotations

import functools

from portproof.diagnose.grafting import Difference, described
from portproof.ir.code import as_code
from portproof.ir.node import ancestry
from portproof.ir.vocabulary import VIEWS
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit

_ADDING = {
    "weight norm": "Wrap the layer in nn.utils.parametrizations.weight_norm.",
    "spectral norm": "Wrap the layer in nn.utils.parametrizations.spectral_norm.",
    "weight standardisation": "Subtract each filter's mean from it and divide by its deviation, in forward.",
}


def explain_normalised(difference: Difference) -> Diagnosis | None:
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
        return Diagnosis(cause, problem, fix, does[0], does[1], (unit.site,), (partner.site,), group=ours or theirs)
    return None


def explain_prepared(difference: Difference) -> Diagnosis | None:
    """The same operations on the activations, as in x * (1 + w) against x * w, or with another part of a table."""
    parts = (difference.ours, difference.theirs)
    prepared = [
        [node for node in part.nodes if any(map(part.side.is_trainable, part.side.graph.static.get(node, ())))]
        for part in parts
    ]
    steps = [[node.op for node in part.steps] for part in parts]
    if steps[0] != steps[1] or len(steps[0]) != 1 or parts[0].steps[0].kind != "elementwise":
        return None
    if all(node.op in VIEWS for nodes in prepared for node in nodes):
        return None
    does = [
        f"uses {as_code(nodes, functools.partial(described, part.side))}" if nodes else "uses them as they are"
        for part, nodes in zip(parts, prepared, strict=True)
    ]
    cause = "wiring" if all(node.kind == "move" for nodes in prepared for node in nodes) else "scale"
    problem = "The weights of {layers} are prepared differently before their use."
    fix = f"Prepare them as the reference does: it {does[1]}."
    return Diagnosis(cause, problem, fix, does[0], does[1], (*parts[0].steps, *prepared[0]), group=fix, line="call")


def _normalisation(side: Structure, unit: Unit) -> str:
    steps = ancestry(item for item in unit.site.inputs if item is not unit.operand)[0]
    if any("svd" in node.op for node in steps):
        return "spectral norm"
    if any(node.kind == "matmul" for node in steps):
        # A product of two learnt matrices is a factorisation; a power iteration keeps its vectors as state.
        is_iterated = any(node.kind == "weight" and not side.is_trainable(node) for node in steps)
        return "spectral norm" if is_iterated and any(node.op in ("div", "reciprocal") for node in steps) else ""
    if any(node.op in ("mean", "var", "std", "var_mean", "std_mean") or node.kind == "norm" for node in steps):
        return "weight standardisation"
    return "weight norm" if any(node.kind == "reduce" or "weight_norm" in node.op for node in steps) else ""
