"""Whether a sample's result depends on its neighbours, or on how many they are."""

from __future__ import annotations

import torch

from portproof.errors import UserError
from portproof.ir.node import Graph, Node, Origin
from portproof.ir.place import Place
from portproof.ir.replay import Replay, ReplayError
from portproof.observe.calls import Outputs, Runner
from portproof.observe.record import draws
from portproof.observe.record.passes import record_program
from portproof.observe.record.places import raised_at
from portproof.observe.record.program import Batch
from portproof.report.finding import Finding
from portproof_shared.behaviour import Arrays, batch_size, differ, first_samples, mixed, neighbour_batches, share_of

_ADVICE = {
    "reduce": "Reduce over each sample's own axes, and not over the batch's.",
    "softmax": "Take the softmax over another axis than the batch's.",
    "norm": "Use stored statistics, or each sample's own, outside training.",
    "recurrent": "Pass batch_first=True, or give the layer its input with time first.",
}


def is_plainly_sound(runner: Runner, batch: Arrays, first: Outputs) -> bool:
    """Three calls in a row clear most ports of both state and mixing. The separate tests say which it is."""
    if batch_size(batch) < 2:
        return False
    try:
        *others, again = runner.calls([*neighbour_batches(batch)[1:], batch])
    except UserError:
        return False
    if differ(first, again) or any(other.keys() != first.keys() for other in others):
        return False
    return not any(mixed(first[path], *(other[path] for other in others)) for path in first)


def mixing_finding(runner: Runner, batch: Arrays) -> Finding:
    node = _first_mixing_node(runner, batch)
    origin = node.origin if node else Origin(call="the model", places=(runner.program.functions.place("build"),))
    advice = "Keep the batch axis apart: a view or reshape must not move elements between samples."
    places = (*origin.built_at[:1], *origin.places) if origin.stock else origin.places
    return Finding(
        "batch-mixing",
        "error",
        "state",
        f"A sample's result depends on the other samples in its batch, from `{origin.call}` on; "
        "in the reference it does not.",
        _ADVICE.get(node.kind if node else "", advice),
        confirmed=True,
        port=(origin.layer,) if origin.layer else (),
        where=tuple(dict.fromkeys([*places[:1], *_moves_before(node), *places])),
    )


def _moves_before(node: Node | None) -> list[Place]:
    """A reshape that shuffles the samples mixes nothing until the next operation."""
    sources = [source for source in node.inputs if source.op == "reshape"] if node else []
    return [place for source in sources for place in source.origin.places[:1]][:1]


def _first_mixing_node(runner: Runner, batch: Arrays) -> Node | None:
    batches = [runner.convert(each) for each in neighbour_batches(batch)]
    graph = record_program(runner.program, "eval", batches[0])
    replays = [_replay(runner, graph, each) for each in batches]
    try:
        with torch.no_grad():
            for node in graph.live:
                if node not in graph.static and mixed(*(replay.value(node).double().numpy() for replay in replays)):
                    return node
    except ReplayError:
        return None
    return None


def _replay(runner: Runner, graph: Graph, batch: Batch) -> Replay:
    def given(node: Node) -> torch.Tensor | None:
        if node.kind == "draw":
            return (
                draws.sample(node.op, node.shape, torch.Generator().manual_seed(0))
                if node.value is None
                else node.value
            )
        if node.kind == "weight":
            return runner.program.tensor(node.name).detach().cpu()
        return batch[node.name].cpu() if node.kind == "input" else None

    return Replay(given)


def size_findings(runner: Runner, batch: Arrays, whole: Outputs) -> list[Finding]:
    """A short last batch and a batch of one must run, and give outputs with a batch axis."""
    size = batch_size(batch)
    for count in sorted({1, size - 1} - {0, size}):
        try:
            (part,) = runner.calls([first_samples(batch, count)])
        except UserError as error:
            cause = error.__cause__ or error
            message = f"The port raises on a batch of {count}, where the reference does not: {cause}"
            return [_size_finding(message, "Take the batch size from the input, as in `x.shape[0]`.", raised_at(error))]
        for path, array in whole.items():
            if path in part and array.size > part[path].size and share_of(array, part[path], size, count) is None:
                message = f"For a batch of {count} the port's output has shape {part[path].shape}, "
                message += f"where a batch of {size} gives {array.shape}."
                fix = "Name the axis in `squeeze()`, and take the batch size from the input."
                return [_size_finding(message, fix, _squeezed_at(runner, batch))]
        # A batch of one may broadcast against a tensor of the usual size, where a short batch would raise.
        if all(path in part and part[path].size < array.size for path, array in whole.items()):
            break
    return []


def _size_finding(message: str, fix: str, where: tuple[Place, ...]) -> Finding:
    return Finding("batch-mixing", "error", "state", message, fix, confirmed=True, where=where)


def _squeezed_at(runner: Runner, batch: Arrays) -> tuple[Place, ...]:
    graph = record_program(runner.program, "eval", runner.convert(batch))
    suspects = [node for node in graph.live if node.op == "squeeze"] or list(graph.outputs.values())
    return tuple(dict.fromkeys(place for node in suspects[::-1] for place in node.origin.places[:1]))
