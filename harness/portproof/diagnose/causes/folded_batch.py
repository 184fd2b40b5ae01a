"""layout, in the batch: frames or time steps are folded into it in one order, and unfolded in the other."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.source import reading
from portproof.source.edits import Replace


def _split(shape: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    return x.reshape(shape[1], shape[0], -1).transpose(0, 1).reshape(shape)


def propose(segment: Segment) -> Iterator[Diagnosis]:
    """Either order of folding is right, so it is the unfolding that has to follow it."""
    samples = {leaf.shape[0] for leaf in segment.alignment.reference.graph.leaves("input") if leaf.shape}
    for node in port_nodes(segment, "move"):
        now = segment.now(node)
        if now.op != "reshape" or node.origin.stock or node.origin.call not in ("view", "reshape", "unflatten"):
            continue
        source, sizes = now.inputs[0], now.shape[:2]
        if len(sizes) < 2 or min(sizes) < 2 or samples.isdisjoint(sizes) or source.shape[:1] != (sizes[0] * sizes[1],):
            continue
        yield Diagnosis(
            "layout",
            "An axis that was folded into the batch is unfolded in the other order in {layers}, so samples are mixed.",
            f"Split the axis as it was joined, into {sizes[::-1]}, and then call .transpose(0, 1).",
            f"splits {source.shape[0]} rows into {sizes}",
            f"keeps each sample's own rows together, as a split into {sizes[::-1]} would here",
            (node,),
            tuple(reference_nodes(segment, "move")[:1]),
            {node: applied(functools.partial(_split, now.shape), node, source)},
            confirmed=True,
            group="folded batch",
            line="call",
            ways=_swapped(node),
        )


def _swapped(node: Node) -> ways.Ways:
    if not (at := ways.call_of(node)):
        return {}
    file = reading.read(at.file)
    given = getattr(file.at(at), "args", [])
    sizes = getattr(given[-1], "elts", given) if given else []
    if len(sizes) < 2:
        return {}
    swapped = [Replace(file.place(sizes[each]), file.code(sizes[1 - each]), verbatim=True) for each in (0, 1)]
    return {
        "transposed": [*swapped, Replace(at, "$it.transpose(0, 1)")],
        "copied": [*swapped, Replace(at, "$it.transpose(0, 1).contiguous()")],
    }
