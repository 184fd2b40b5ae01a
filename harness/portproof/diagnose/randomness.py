"""Dropout and noise: on one side only, in the wrong mode, at another rate or over other axes."""

from __future__ import annotations

from portproof.diagnose.grafting import Difference
from portproof.diagnose.layers import lone
from portproof.ir.code import number
from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit

SAMPLING = "sampling layer"


def _draw(unit: Unit) -> Node:
    return next(iter(unit.leaves))


def _rate(side: Structure, unit: Unit) -> float | None:
    for node in ancestry([unit.site], lambda item: item is not unit.site and item not in side.graph.static)[0]:
        constant = number_in(node.arguments.get("other")) or number_in(node.arguments.get("self"))
        if constant is not None and side.graph.static.get(node):
            if node.op in ("ge", "gt"):
                return constant
            if node.op in ("lt", "le") or (node.op == "add" and 0 < constant < 1):
                return 1 - constant
    return None


def _dropout_words(side: Structure, unit: Unit | None) -> str:
    if unit is None:
        return "drops nothing"
    rate, draw = _rate(side, unit), _draw(unit)
    if rate is None:
        return f"draws {draw.op} noise of shape {draw.shape}"
    shared = (
        "each cell alone"
        if draw.size == unit.site.size
        else f"by one mask of shape {draw.shape} over {unit.site.shape}"
    )
    return f"drops {number(round(rate, 6))} of the values, {shared}"


def explain(difference: Difference) -> Diagnosis | None:
    alignment = difference.segment.alignment
    ours, theirs = (
        next((unit for unit in part.units if unit.kind == "random"), None)
        for part in (difference.ours, difference.theirs)
    )
    if ours is None and theirs is None:
        return None
    if ours is None and theirs is not None and (takers := alignment.pairer.takers.get(theirs)):
        ours = takers[0][0]
    if theirs is None and ours is not None and (partners := alignment.pairer.partners.get(ours)):
        theirs = partners[0].reference
    if any(unit.kind == "cell" for unit in difference.theirs.units) and ours is None:
        fix = "PyTorch's recurrent layers have no dropout inside a step: loop over a cell, with one mask for all steps."
        return Diagnosis("dropout", "The reference's recurrent layer has dropout that {layers} lacks.", fix)
    does = (_dropout_words(alignment.port, ours), _dropout_words(alignment.reference, theirs))
    blamed = (ours.site, _draw(ours)) if ours else ()
    if (ours is None or theirs is None) and (only := ours or theirs) and _draw(only).op != "uniform":
        return lone(difference, SAMPLING, ours is not None, blamed=blamed)
    if alignment.pass_name in ("eval", "resized") and (ours is None or theirs is None):
        problem = (
            "Dropout stays on in evaluation mode in {layers}."
            if ours
            else "The reference keeps its randomness in evaluation mode, at {layers}."
        )
        fix = f"Pass training={'self.training' if ours else True} to F.dropout" + (
            ", or use nn.Dropout." if ours else "."
        )
        return Diagnosis("mode", problem, fix, *does, blamed, alike=fix)
    if theirs is None:
        problem = "The port has dropout that the reference lacks: {layers}."
        return Diagnosis(
            "dropout", problem, "Remove it.", *does, blamed, alike="extra", evidence={"lone": ("extra", does[0])}
        )
    fix = _dropout_fix(alignment.reference, theirs)
    if ours is None:
        problem = "The reference has dropout that the port lacks, at {layers}."
        kind = "path" if _draw(theirs).size == theirs.site.shape[0] else "cells"
        return Diagnosis(
            "dropout", problem, fix, *does, alike=f"missing {kind}", evidence={"lone": ("missing", does[1])}
        )
    if does[0] == does[1] and _rate(alignment.port, ours) is None:
        return None  # the noise is alike; what is done with it differs
    return Diagnosis("dropout", "The dropout differs from the reference's in {layers}.", fix, *does, blamed, alike=fix)


def _dropout_fix(side: Structure, unit: Unit) -> str:
    rate, draw = _rate(side, unit), _draw(unit)
    if rate is None:
        return ""
    shown = number(round(rate, 6))
    if draw.size == unit.site.size:
        return f"Use F.dropout(x, {shown}, self.training)."
    if draw.size == unit.site.shape[0]:
        return f'Drop whole samples: torchvision.ops.stochastic_depth(x, {shown}, "row", self.training).'
    return (
        f"Share the mask as the reference does, x * F.dropout(x.new_ones{draw.shape}, {shown}, "
        "self.training); nn.Dropout1d and nn.Dropout2d drop whole channels."
    )
