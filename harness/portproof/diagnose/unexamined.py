"""Behind a layer of the wrong shape no values can be compared, but what follows two partners still can be."""

from __future__ import annotations

from collections.abc import Iterator

from portproof.diagnose import ways
from portproof.diagnose.causes.activation import NONE, Activation, recognise
from portproof.diagnose.grafting import Part
from portproof.ir.node import Node
from portproof.ir.vocabulary import VIEWS
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.structure import Structure


def activations(alignment: Alignment) -> Iterator[Diagnosis]:
    """One that a side lacks is not told, since it may only come later there."""
    for unit, (option, *_) in alignment.pairer.partners.items():
        if unit.kind == "random" or not option.is_anchor or unit.end not in alignment.unexamined:
            continue
        ours, theirs = _after(alignment.port, unit.end), _after(alignment.reference, option.reference.end)
        if ours and theirs and str(ours[1]) != str(theirs[1]) and ours[0].result in alignment.unexamined:
            (part, used), (other, wanted) = ours, theirs
            is_one_call = len({node.origin.number for node in part.steps}) == 1
            yield Diagnosis(
                "activation",
                "The activation differs from the reference's in {layers}.",
                f"Use {wanted}.",
                str(used),
                str(wanted),
                tuple(part.steps),
                tuple(other.steps),
                group=f"{used} {wanted}",
                ways=ways.replaced(part.steps[-1], wanted.code, wanted.module) if is_one_call else {},
            )


def _after(side: Structure, start: Node) -> tuple[Part, Activation] | None:
    """The function of one element that is all that reads a tensor."""
    nodes, graph = [start], side.graph
    for node in nodes:
        for reader in graph.consumers[node]:
            is_pointwise = reader.kind == "elementwise" or reader.op in VIEWS
            if is_pointwise and reader not in nodes and all(i in nodes or i.kind == "constant" for i in reader.inputs):
                nodes.append(reader)
    if any(reader not in nodes for node in nodes[:-1] for reader in graph.consumers[node]):
        return None
    part = Part(side, nodes[1:], [start], nodes[-1])
    found = recognise(part) if part.steps else None
    return (part, found) if found and found is not NONE else None
