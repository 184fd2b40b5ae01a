"""Recurrent layers: the first state, the direction, which axis is time, and what happens over padding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from portproof.align.alignment import Diagnosis
from portproof.align.segment import Segment
from portproof.causes.editing import applied, port_nodes
from portproof.graph.node import Node
from portproof.record.vocabulary import number_in

_PACK = (
    "Pack the sequences: pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False) before "
    "the layer, and pad_packed_sequence(y, batch_first=True, total_length=x.size(1)) after it."
)


def propose(segment: Segment) -> Iterator[Diagnosis]:
    calls: dict[int, list[Node]] = {}
    for node in port_nodes(segment, "recurrent"):
        calls.setdefault(node.origin.number, []).append(node)
    theirs = tuple(node for node in segment.reference if segment.alignment.reference.in_loop(node))[:1]
    for nodes in calls.values():

        def edit(cause: str, words: tuple[str, str, str, str], change: Any, line: Any = "call") -> Diagnosis:
            patches = {node: change(segment.now(node)) for node in nodes}  # noqa: B023
            return Diagnosis(cause, *words, (nodes[0],), theirs, patches, alike=words[1], line=line)  # noqa: B023

        first = segment.now(nodes[0])
        if any(number_in(first.arguments[name]) != 0 for name in ("hidden", "memory") if first.arguments[name]):
            problem = "The first state is not the reference's in {layers}."
            words = (
                problem,
                "Pass no initial state, so that it starts at zero.",
                "is given a state",
                "starts from zeros",
            )
            yield edit("recurrent", words, _from_zeros)
        problem = "Time and batch are swapped in {layers}."
        fix = "Set batch_first to match the input: True for (batch, time, features)."
        yield edit("recurrent", (problem, fix, "steps through the batch", "steps through time"), _across, "setting")
        problem = "The sequence is read in the other direction in {layers}."
        words = (
            problem,
            "Flip the time axis before the layer, and again after it.",
            "reads one way",
            "reads the other",
        )
        yield edit("recurrent", words, lambda now: now.changed(reverse=not now.arguments["reverse"]))
        if first.arguments["mask"] is not None:
            skipped = ("Padding is skipped in {layers}, but not in the reference.", "Do not pack the sequences.")
            yield edit("mask", (*skipped, "skips padded steps", "runs over them"), lambda now: now.changed(mask=None))
            continue
        overrun = ("The recurrence runs over the padding in {layers}.", _PACK)
        for mask in _masks(segment, first):
            does = ("updates its state on padded steps", "holds its state over padded steps")
            yield edit("mask", (*overrun, *does), lambda now, mask=mask: now.changed(mask=mask))


def _from_zeros(node: Node) -> Node:
    states = {name: node.arguments[name] for name in ("hidden", "memory") if node.arguments[name]}
    return node.changed(**{name: applied(torch.zeros_like, state, state) for name, state in states.items()})


def _across(node: Node) -> Node:
    sequence, width = node.arguments["input"], node.arguments["hidden"].shape[1]
    zeros = applied(lambda x: x.new_zeros(len(x), width), node, sequence)
    states = {name: zeros for name in ("hidden", "memory") if node.arguments[name]}
    turned = node.changed(input=applied(lambda x: x.transpose(0, 1), node, sequence), **states)
    return turned if node.result else applied(lambda y: y.transpose(0, 1), node, turned)


def _masks(segment: Segment, layer: Node) -> Iterator[Node]:
    """The reference's truth values that have one cell for each step of each sequence, time first."""
    steps, batch = layer.arguments["input"].shape[:2]
    seen: list[torch.Tensor] = []
    for node in segment.reference:
        if not node.is_float and node.size == steps * batch and (value := segment.value(node)).dtype == torch.bool:
            for mask in (value.reshape(batch, steps).t(), value.reshape(steps, batch)):
                if len(seen) < 4 and not any(torch.equal(mask, other) for other in seen):
                    seen.append(mask)
                    yield Node("port", "constant", "constant", (steps, batch), False, value=mask)
