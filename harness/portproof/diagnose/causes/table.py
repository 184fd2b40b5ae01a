"""A fixed table that is added to the activations or multiplies them, as a positional encoding is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from portproof.diagnose.editing import port_nodes, reference_nodes
from portproof.diagnose.grafting import Difference, Part
from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.matching import relative_error
from portproof.mapping.segment import Segment


def propose(segment: Segment) -> Iterator[Diagnosis]:
    """A fixed matrix, such as a graph's edges or a filter bank, may be read many times between two cut points."""
    ours, theirs = _products(port_nodes(segment, "matmul")), _products(reference_nodes(segment, "matmul"))
    if [matrix.shape for _, matrix in ours] != [matrix.shape for _, matrix in theirs]:
        return
    wrong = [
        (node, matrix, other, wanted)
        for (node, matrix), (other, wanted) in zip(ours, theirs, strict=True)
        if relative_error(matrix.value, wanted.value) > segment.tolerance and node not in segment.alignment.patches
    ]
    if wrong:
        node, matrix, other, wanted = wrong[0]
        is_turned = relative_error(matrix.value.t(), wanted.value) <= segment.tolerance
        yield Diagnosis(
            "scale",
            "A fixed matrix differs from the reference's in {layers}.",
            "Transpose it." if is_turned else "Compute it as the reference does: compare its values and their order.",
            f"multiplies by another matrix of shape {matrix.shape}",
            f"multiplies by a matrix of shape {wanted.shape}",
            (node, matrix),
            (other,),
            {node: node.rewired({matrix: replace(matrix, value=wanted.value)}) for node, matrix, _, wanted in wrong},
            group="matrix",
            line="call",
        )


def _products(nodes: list[Node]) -> list[tuple[Node, Node]]:
    return [(node, item) for node in nodes for item in node.inputs if item.kind == "constant" and len(item.shape) == 2]


def explain(difference: Difference) -> Diagnosis | None:
    parts = (difference.ours, difference.theirs)
    ours, theirs = map(_tables, parts)
    if not (ours or theirs) or len(parts[0].inputs) != len(parts[1].inputs):
        return None
    does = [f"applies a table of shape {each[0].shape}" if each else "applies none" for each in (ours, theirs)]
    is_pointwise = all(node.kind == "elementwise" for part in parts for node in part.steps)
    if not is_pointwise and not (ours and theirs and _has_other_values(difference, ours, theirs)):
        return None
    if ours and theirs:
        problem = "A fixed table differs from the reference's in {layers}."
        fix = (
            "Compute it as the reference does: compare its constants, its first position and the order of its columns."
        )
        blamed = (*ours[:1], *parts[0].having("elementwise")[-1:], *ours[1:])
        return Diagnosis("scale", problem, fix, does[0], does[1], blamed, group="table", line="call")
    table, plain = (ours[0], parts[1]) if ours else (theirs[0], parts[0])
    if any(number_in(node.arguments.get("other")) is None for node in plain.steps):
        return None
    cause = "scale" if table.size in table.shape else "extra-layer" if ours else "missing-layer"
    if ours:
        problem, fix = "The port applies a fixed table that the reference lacks: {layers}.", "Remove it."
    else:
        problem, fix = "The reference applies a fixed table, such as a positional encoding, at {layers}.", ""
    return Diagnosis(cause, problem, fix, does[0], does[1], group="table")


def _tables(part: Part) -> list[Node]:
    side = part.side
    pointwise = part.having("elementwise")
    held = [item for node in pointwise for item in node.inputs if item in side.graph.static and item.is_float]
    leaves = ancestry(held, lambda node: node.is_leaf)[1]
    fixed = [leaf for leaf in leaves if leaf.kind != "draw" and not side.is_trainable(leaf) and leaf.is_float]
    # The statistics of a norm are no table.
    stored = {
        leaf for unit in side.units for leaf, role in unit.leaves.items() if role == "variance" or len(unit.leaves) > 2
    }
    return [leaf for leaf in fixed if leaf.size > 1 and number_in(leaf) is None and leaf not in stored]


def _has_other_values(difference: Difference, ours: list[Node], theirs: list[Node]) -> bool:
    """Whatever the tables' shapes and signs, which vary with the spelling."""
    used, wanted = (
        torch.cat([difference.segment.value(table).abs().flatten() for table in tables]).unique()
        for tables in (ours, theirs)
    )
    above = wanted[torch.searchsorted(wanted, used * (1 - 1e-4) - 1e-5).clamp(max=len(wanted) - 1)]
    return not torch.allclose(above, used, rtol=2e-4, atol=2e-5)
