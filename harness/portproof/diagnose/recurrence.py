"""Recurrent layers: the first state, the direction, which axis is time, and what happens over padding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from portproof.diagnose.editing import applied, port_nodes
from portproof.diagnose.grafting import Difference
from portproof.ir.code import in_words
from portproof.ir.node import Node
from portproof.ir.vocabulary import number_in
from portproof.mapping.cells import behind_moves
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.loops import Cell
from portproof.mapping.segment import Segment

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


def propose_both_ends(segment: Segment) -> Iterator[Diagnosis]:
    """At the last step, the backward direction has read one step only."""
    for node in port_nodes(segment, "move"):
        now = segment.now(node)
        joined = behind_moves(now.inputs[0])
        if now.op != "select" or [part.kind for part in joined.inputs] != ["recurrent"] * 2:
            continue

        def both_ends(outputs: torch.Tensor, axis: int = now.arguments["dim"]) -> torch.Tensor:
            forwards, backwards = outputs.chunk(2, -1)
            return torch.cat([forwards.select(axis, -1), backwards.select(axis, 0)], -1)

        problem = "One step is taken from both directions of a bidirectional layer, in {layers}."
        fix = "Take the last state of each: torch.cat([h[-2], h[-1]], -1)."
        does = ("takes one step's output", "takes the forward direction's last step, and the backward one's first")
        edit = {node: applied(both_ends, node, now.inputs[0])}
        yield Diagnosis("recurrent", problem, fix, *does, (node, joined), patches=edit, alike=fix, line="call")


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


def explain(difference: Difference) -> Diagnosis | None:
    ours, theirs = (
        [unit for unit in part.units if isinstance(unit, Cell)] for part in (difference.ours, difference.theirs)
    )
    pairer = difference.segment.alignment.pairer
    if not ours or not theirs or any(unit not in pairer.partners for unit in ours):
        return None
    steps = [
        [node for node in part.dynamic if part.side.in_loop(node)] for part in (difference.ours, difference.theirs)
    ]
    masked = [any(node.op == "where" or node.arguments.get("mask") is not None for node in nodes) for nodes in steps]
    if masked[0] != masked[1]:
        does = [f"{'holds' if each else 'updates'} its state on padded steps" for each in masked]
        fix = "Hold the state over padding: h = torch.where(real, new_h, h)." if masked[1] else "Run over every step."
        return Diagnosis(
            "mask", "Padding is treated differently in {layers}.", fix, does[0], does[1], (ours[0].site,), line="call"
        )
    hints = []
    if any(node.op in ("clamp", "hardtanh", "minimum", "clamp_min") for node in steps[1]):
        hints.append("its gates use a hard sigmoid")
    if theirs[0].dimensions[0] == 3 and len(theirs[0].biases) < 2:
        hints.append("it resets the state before the product (reset_after=False), which nn.GRU can't")
    detail = f": {' and '.join(hints)}" if hints else ""
    fix = f"Write the cell as the reference does, in a loop over time{detail}. Check its first state too."
    does = [in_words(nodes[-14:]) for nodes in steps]
    return Diagnosis(
        "recurrent", "The recurrence differs from the reference's in {layers}.", fix, does[0], does[1], (ours[0].site,)
    )


def explain_result(difference: Difference) -> Diagnosis | None:
    """The layer itself agrees, and another of its results is taken."""
    ours, theirs = difference.ours, difference.theirs
    if (
        ours.steps
        or [node.kind for node in ours.inputs] != ["recurrent"]
        or not any(map(theirs.side.in_loop, theirs.steps))
    ):
        return None
    layer = node = ours.inputs[0]
    while node.origin.number == layer.origin.number and (readers := ours.side.graph.consumers[node]):
        node = readers[0]
    problem = "Another result of the recurrent layer is passed on than the reference's, at {layers}."
    fix = "Check which one: the layer returns (every step's output, h), and an LSTM (every step's output, (h, c))."
    does = f"passes on {('its outputs', 'its last hidden state', 'its cell state')[layer.result or 0]}"
    return Diagnosis("wiring", problem, fix, does, "passes on another", (node, layer), line="call", alike=problem)
