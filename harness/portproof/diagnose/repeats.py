"""A port that computes a tensor twice, where the reference keeps it, meets its known faults twice."""

from __future__ import annotations

from dataclasses import replace

import torch

from portproof.diagnose.editing import applied, port_nodes
from portproof.ir.node import Node, map_nodes
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment


def explain(segment: Segment) -> Diagnosis | None:
    """An earlier diagnosis again. It needs no trial: the second computation is the first, operation for operation."""
    alignment = segment.alignment
    units = (unit for node in segment.port for unit in alignment.port.starting_at.get(node, ()))
    if not alignment.diagnoses or all(unit in alignment.pairer.partners for unit in units):
        return None
    for second in reversed(port_nodes(segment)):
        for first in segment.cuts:
            if first.index < second.index and (first.op, first.shape) == (second.op, second.shape):
                copied = _copied(first, second)
                for known in (each for each in alignment.diagnoses if not copied.isdisjoint(each.patches)):
                    return replace(known, patches={second: applied(torch.clone, second, first)})
    return None


def _copied(first: Node, second: Node) -> set[Node]:
    """The operations behind `first` that `second` repeats; none if the two differ anywhere."""
    pending, seen = [(first, second)], set()
    while pending:
        one, other = pair = pending.pop()
        if one is not other and pair not in seen:
            if not _is_same_call(one, other):
                return set()
            seen.add(pair)
            pending += zip(one.inputs, other.inputs, strict=True)
    return {one for one, _ in seen}


def _is_same_call(one: Node, other: Node) -> bool:
    if one.kind == other.kind == "constant":
        return torch.equal(one.value, other.value)
    settings = [map_nodes(node.arguments, node.inputs.index) for node in (one, other)]
    is_alike = (one.function, one.result, one.tracked) == (other.function, other.result, other.tracked)
    return not one.is_leaf and is_alike and settings[0] == settings[1] and len(one.inputs) == len(other.inputs)
