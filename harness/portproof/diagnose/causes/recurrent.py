"""recurrent: the first state, the direction, which axis is time, or another cell."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, port_nodes
from portproof.diagnose.grafting import Difference
from portproof.diagnose.ways import Ways
from portproof.ir.code import in_words
from portproof.ir.node import Node
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.elements import behind_views
from portproof.mapping.loops import Cell
from portproof.mapping.segment import Segment
from portproof.source.edits import Edit, SetArgument


def calls(segment: Segment) -> Iterator[tuple[list[Node], tuple[Node, ...]]]:
    """The nodes of each of the port's calls of a recurrent layer, and where the reference's loop starts."""
    found: dict[int, list[Node]] = {}
    for node in port_nodes(segment, "recurrent"):
        found.setdefault(node.origin.number, []).append(node)
    theirs = tuple(node for node in segment.reference if segment.alignment.reference.in_loop(node))[:1]
    return ((nodes, theirs) for nodes in found.values())


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for nodes, theirs in calls(segment):
        for words, change, line, own in _options(nodes[0], segment.now(nodes[0])):
            patches = {node: change(segment.now(node)) for node in nodes}
            yield Diagnosis(
                "recurrent", *words, (nodes[0],), theirs, patches, True, group=words[1], line=line, ways=own
            )


def _options(node: Node, now: Node) -> Iterator[tuple[tuple[str, str, str, str], Callable[[Node], Node], Any, Ways]]:
    if any(number_in(now.arguments[name]) != 0 for name in ("hidden", "memory") if now.arguments[name]):
        problem, fix = "The first state is not the reference's in {layers}.", "Pass no first state, so that it is zero."
        own: Ways = {"no state": [SetArgument(at, "hx", None, 1)]} if (at := ways.call_of(node)) else {}
        yield (problem, fix, "is given a state", "starts from zeros"), _from_zeros, "call", own
    problem = "Time and batch are swapped in {layers}."
    fix = "Set batch_first to match the input: True for (batch, time, features)."
    is_first = (at := ways.settings_of(node)) and getattr(ways.given(at, "batch_first"), "value", False)
    own = ways.setting(node, batch_first=not is_first)
    yield (problem, fix, "steps through the batch", "steps through time"), _across, "setting", own
    problem = "The sequence is read in the other direction in {layers}."
    words = (problem, "Flip the time axis before the layer, and again after it.", "reads one way", "reads the other")
    yield words, lambda now: now.changed(reverse=not now.arguments["reverse"]), "call", {}


def propose_both_ends(segment: Segment) -> Iterator[Diagnosis]:
    """At the last step, the backward direction has read one step only."""
    for node in port_nodes(segment, "move"):
        now = segment.now(node)
        joined = behind_views(now.inputs[0])
        if now.op != "select" or [part.kind for part in joined.inputs] != ["recurrent"] * 2:
            continue

        def both_ends(outputs: torch.Tensor, axis: int = now.arguments["dim"]) -> torch.Tensor:
            forwards, backwards = outputs.chunk(2, -1)
            return torch.cat([forwards.select(axis, -1), backwards.select(axis, 0)], -1)

        problem = "One step is taken from both directions of a bidirectional layer, in {layers}."
        fix = "Take the last state of each direction: the layer returns them beside its outputs."
        does = ("takes one step's output", "takes the forward direction's last step, and the backward one's first")
        edit = {node: applied(both_ends, node, now.inputs[0])}
        half, before = now.shape[-1] // 2, ":, " * now.arguments["dim"]
        own = ways.replaced(node, f"torch.cat([{{0}}[{before}-1, ..., :{half}], {{0}}[{before}0, ..., {half}:]], -1)")
        theirs = tuple(other for other in segment.reference if other.op == "cat")[-1:]
        yield Diagnosis(
            "recurrent", problem, fix, *does, (node, joined), theirs, edit, True, group=fix, line="call", ways=own
        )


def _from_zeros(node: Node) -> Node:
    states = {name: node.arguments[name] for name in ("hidden", "memory") if node.arguments[name]}
    return node.changed(**{name: applied(torch.zeros_like, state, state) for name, state in states.items()})


def _across(node: Node) -> Node:
    sequence, width = node.arguments["input"], node.arguments["hidden"].shape[1]
    zeros = applied(lambda x: x.new_zeros(len(x), width), node, sequence)
    states = {name: zeros for name in ("hidden", "memory") if node.arguments[name]}
    turned = node.changed(input=applied(lambda x: x.transpose(0, 1), node, sequence), **states)
    return turned if node.result else applied(lambda y: y.transpose(0, 1), node, turned)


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
        fix = "On padded steps keep the state as it was, with torch.where." if masked[1] else "Run over every step."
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
    problem = "The recurrence differs from the reference's in {layers}."
    own: dict[str, Sequence[Edit]] = {}
    for name in ("tanh", "relu") if theirs[0].dimensions[0] == 1 else ():
        own |= ways.named(name, ways.first(ways.setting(ours[0].site, nonlinearity=f'"{name}"')))
    return Diagnosis("recurrent", problem, fix, does[0], does[1], (ours[0].site,), ways=own)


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
    return Diagnosis("wiring", problem, fix, does, "passes on another", (node, layer), line="call", group=problem)
