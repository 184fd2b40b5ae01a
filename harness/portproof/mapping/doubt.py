"""Whether a difference is the port's, or may be the weight mapping's. Only the first fails a port."""

from __future__ import annotations

import json

import torch

from portproof.ir.node import Node, ancestry
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.effects import MAY_CANCEL
from portproof.mapping.structure import Structure
from portproof.mapping.words import kind_in_words
from portproof.report.text import some_of

_MOST_LISTED = 40
_NORMS = ("normalisation", "batch norm")


def left_over(alignment: Alignment, side: Structure) -> list[Node]:
    """The learnt weights that a side uses and that have no partner, but for biases that a batch norm removes."""
    removed = {elements.leaf for unit in side.units if side.norm_after(unit) for elements in unit.bias}
    used = (node for node in side.graph.live if node.kind == "weight" and side.is_trainable(node))
    return [leaf for leaf in used if not alignment.mapping.of(leaf) and leaf not in removed]


def could_be_mapped(alignment: Alignment) -> bool:
    """Whether both sides have as many elements left over, so that some mapping that we don't know may exist."""
    sides = (alignment.port, alignment.reference)
    ours, theirs = lacking = [_lacking(alignment, side) for side in sides]
    units = (
        unit
        for side, leaves in zip(sides, lacking, strict=True)
        for leaf in leaves
        for unit in side.using.get(leaf.name, [None])
    )
    # A norm that has no partner is in another place: it has no spelling that pairs so badly.
    paired = {*alignment.pairer.partners, *(unit for unit, takers in alignment.pairer.takers.items() if takers)}
    are_norms = all(unit and unit not in paired and kind_in_words(unit) in _NORMS for unit in units)
    return sum(ours.values()) == sum(theirs.values()) > 0 and not are_norms


def is_certain(alignment: Alignment, diagnosis: Diagnosis) -> bool:
    """It is, unless a weight that leads to it may be mapped wrongly."""
    port, mapping = alignment.port, alignment.mapping
    if could_be_mapped(alignment):
        upstream = ancestry([*diagnosis.blamed, *filter(None, [diagnosis.end])])[0]
        # Such a difference may be one that a later layer makes up for, if only it were mapped.
        may_cancel = diagnosis.cause in MAY_CANCEL - {"activation"}
        return (
            bool(diagnosis.patches)
            and not may_cancel
            and _lacking(alignment, port).keys().isdisjoint(upstream)
            and not _borrowed(alignment, diagnosis)
        )
    if not diagnosis.confirmed and _may_be_mispaired(alignment, diagnosis):
        return False
    borrowed = _borrowed(alignment, diagnosis)
    if any(link.is_given for leaf in borrowed for link in mapping.of(leaf)):
        return False  # it may as well be map_weights() that is wrong
    if diagnosis.patches and not borrowed:
        return True
    ours, theirs = (sum(_lacking(alignment, side).values()) for side in (port, alignment.reference))
    return ours != theirs or diagnosis.cause != "unexplained"


def _may_be_mispaired(alignment: Alignment, diagnosis: Diagnosis) -> bool:
    """Whether it lies at or behind layers that may pair otherwise. The first such difference is still the port's."""
    crossed = {unit.site for unit in alignment.pairer.crossed()}

    def is_behind(each: Diagnosis) -> bool:
        return not crossed.isdisjoint(ancestry([*each.blamed, *each.counterparts])[0])

    first = next(filter(is_behind, alignment.diagnoses), None) if crossed else None
    is_about_layers = diagnosis.cause in ("extra-layer", "missing-layer", "wiring", "unexplained")
    return first is not None and is_about_layers and is_behind(diagnosis) and diagnosis is not first


def reason(alignment: Alignment) -> str:
    """With a map_weights() to fill in, for the weights that are left over, or else for those under suspicion."""
    ours, theirs = ([*_lacking(alignment, side)] for side in (alignment.port, alignment.reference))
    if not ours or not theirs:
        theirs = [*theirs, *(leaf for each in alignment.diagnoses for leaf in _borrowed(alignment, each))]
        ours = [*ours, *(link.port.leaf for leaf in theirs for link in alignment.mapping.of(leaf))]
    if not ours:
        blamed = (alignment.port.node_name(node) for each in alignment.diagnoses for node in each.blamed[:1])
        return f"The sides differ at {some_of(list(dict.fromkeys(blamed)), 3)}, but it may be the mapping that does."
    is_given = any(link.is_given for leaf in ours for link in alignment.mapping.of(leaf))
    advice = "Check what map_weights() gives for them" if is_given else "Fill this in, and add it to the port"
    return "\n".join(
        [
            f"Could not map these weights, so the difference that was measured may not be the port's. {advice}:",
            "def map_weights(model, weights):",
            *_listed(theirs, "    # weights[{}] is {}"),
            "    return {",
            *_listed(ours, "        {}: ...,  # {}"),
            "    }",
        ]
    )


def _listed(leaves: list[Node], form: str) -> list[str]:
    shapes = {leaf.name: leaf.shape for leaf in leaves}
    lines = [form.format(json.dumps(name), shape) for name, shape in shapes.items()]
    rest = [f"    # and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return [*lines[:_MOST_LISTED], *rest]


def _lacking(alignment: Alignment, side: Structure) -> dict[Node, int]:
    """How many elements that are read have no partner, in each learnt weight that has any such."""
    counts = {leaf: leaf.size for leaf in left_over(alignment, side)}
    for leaf, uses in side.reads_of.items():
        if leaf not in counts and side.is_trainable(leaf) and alignment.mapping.of(leaf):
            open_uses = [use.indices for use in uses if alignment.mapping.lacks(use.elements)]
            if open_uses:
                counts[leaf] = int((~alignment.mapping.linked(leaf).flatten()[torch.cat(open_uses).unique()]).sum())
    return counts


def _borrowed(alignment: Alignment, diagnosis: Diagnosis) -> list[Node]:
    """The reference's learnt weights that an edit takes along. Such an edit locates a fault, and proves none."""
    read = ancestry(diagnosis.patches.values(), lambda node: node.index >= 0)[1]
    return [
        node
        for node in read
        if node.side == "reference" and node.kind == "weight" and alignment.reference.is_trainable(node)
    ]


def pairs_to_paste(alignment: Alignment) -> str:
    units = [unit for unit in dict.fromkeys(alignment.undecided) if unit in alignment.pairer.partners]
    lines = [
        f'"{alignment.reference.name(alignment.pairer.partners[unit][0].reference)}" = "{alignment.port.name(unit)}"'
        for unit in units
    ]
    return (
        "Too many layers fit each other to try every pairing. Correct this guess and put it in port.toml:\n[pairs]\n"
        + "\n".join(lines)
    )
