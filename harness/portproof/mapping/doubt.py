"""Whether a difference is the port's, or may be the weight mapping's. Only the first fails a port."""

from __future__ import annotations

from portproof.ir.node import Node, ancestry
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.structure import Structure
from portproof.mapping.words import kind_in_words

_MOST_LISTED = 12


def left_over(alignment: Alignment, side: Structure) -> list[Node]:
    """The learnt weights that a side uses and that have no partner, but for biases that a batch norm removes."""
    removed = {cells.leaf for unit in side.units if side.norm_after(unit) for cells in unit.bias}
    used = (node for node in side.graph.live if node.kind == "weight" and side.is_trainable(node))
    return [leaf for leaf in used if not alignment.mapping.of(leaf) and leaf not in removed]


def could_be_mapped(alignment: Alignment) -> bool:
    """Whether both sides have as many weights left over, so that some mapping that we don't know may exist."""
    ours, theirs = _counts(alignment)
    sides = (alignment.port, alignment.reference)
    units = [
        unit for side in sides for leaf in left_over(alignment, side) for unit in side.using.get(leaf.name, [None])
    ]
    # A norm that has no partner is in another place: it has no spelling that pairs so badly.
    return ours == theirs > 0 and not all(
        unit and kind_in_words(unit) in ("normalisation", "batch norm") for unit in units
    )


def is_certain(alignment: Alignment, diagnosis: Diagnosis) -> bool:
    """It is, if no weight is involved, if the counts of weights can't match, or if a known cause fits."""
    borrowed = ancestry(diagnosis.patches.values(), lambda node: node.index >= 0)[1]
    weights = [node for node in borrowed if node.kind == "weight" and node.side == "reference"]
    if diagnosis.patches and not any(map(alignment.reference.is_trainable, weights)):
        blamed = {leaf for node in diagnosis.blamed for item in node.inputs for leaf in _leaves(alignment, item)}
        return not could_be_mapped(alignment) or blamed.isdisjoint(left_over(alignment, alignment.port))
    ours, theirs = _counts(alignment)
    return ours != theirs or (not could_be_mapped(alignment) and diagnosis.cause != "unexplained")


def reason(alignment: Alignment) -> str:
    lines = ["Could not map these weights, so the difference that was measured may not be the port's."]
    for label, side in (("reference", alignment.reference), ("port", alignment.port)):
        if leaves := left_over(alignment, side):
            listed = ", ".join(f"{leaf.name} {leaf.shape}" for leaf in leaves[:_MOST_LISTED])
            lines.append(f"  {label}: {listed}{', ...' * (len(leaves) > _MOST_LISTED)}")
    if len(lines) == 1:
        blamed = [node for each in alignment.diagnoses for node in each.blamed[:1]]
        lines += [f"  port: {name}" for name in dict.fromkeys(map(alignment.port.node_name, blamed))]
    return "\n".join(lines)


def _leaves(alignment: Alignment, node: Node) -> frozenset[Node]:
    return alignment.port.graph.static.get(node, frozenset())


def _counts(alignment: Alignment) -> tuple[int, int]:
    ours, theirs = (
        sum(leaf.size for leaf in left_over(alignment, side)) for side in (alignment.port, alignment.reference)
    )
    return ours, theirs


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
