"""Random numbers from another distribution: uniform for normal, or whole numbers in another range."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from portproof.diagnose import ways
from portproof.ir.node import Graph, Node, ancestry
from portproof.ir.replay import Replay
from portproof.mapping import layout as layouts
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment, laid_out
from portproof.source.edits import Edit, Replace, SetArgument
from portproof.source.reading import called, syntax

_FUNCTIONS = {"uniform": "rand", "normal": "randn"}
_Sample = tuple[Node, Node]  # the plain random numbers, and what the call that took them returned


def propose(segment: Segment) -> Iterator[Diagnosis]:
    """Samples that differ don't pair, and may keep others from pairing. So all are taken from the reference."""
    alignment = segment.alignment
    ours, theirs = _samples(alignment.port.graph, segment.port), _samples(alignment.reference.graph, segment.reference)
    pairs = [(ours[size], theirs[size]) for size in ours.keys() & theirs.keys()]
    wrong = [(port, reference) for port, reference in pairs if _in_words(*port) != _in_words(*reference)]
    readers = {node: None for (_, result), _ in pairs for node in alignment.port.graph.consumers[result]}
    if not wrong or not alignment.patches.keys().isdisjoint(readers):
        return
    port, reference = min(wrong, key=lambda pair: pair[0][1].index)
    wanted = _in_words(*reference)
    for layout in layouts.likely(reference[1].shape, port[1].shape, segment.hints)[:3]:
        swap = {}
        for (_, result), (_, other) in pairs:
            way = layout if result is port[1] else layouts.likely(other.shape, result.shape, segment.hints)[0]
            swap[result] = laid_out(other, way, result.shape)
        yield Diagnosis(
            "dropout" if port[1].origin.in_model else "loss-formula",
            "The random numbers in {layers} have another distribution than the reference's.",
            f"Take {wanted}.",
            f"takes {_in_words(*port)}",
            f"takes {wanted}",
            (port[1],),
            (reference[1],),
            {node: node.rewired(swap) for node in readers},
            confirmed=port[0].op != reference[0].op,
            line="call",
            ways={"its distribution": edits} if (edits := _edits(port, reference)) else {},
        )


def of_another_kind(segment: Segment) -> Diagnosis | None:
    """This needs no trial, which it could fail: a layer that reads such a sample may have been paired wrongly."""
    return next((each for each in propose(segment) if each.confirmed), None)


def _samples(graph: Graph, nodes: Sequence[Node]) -> dict[int, _Sample]:
    """By size, of those that no other has the size of. Dropout's are another cause's."""
    found: dict[int, list[_Sample]] = {}
    inside = set(nodes)
    for leaf in ancestry(nodes, lambda node: node not in inside and node not in graph.static)[0]:
        if leaf.kind == "draw" and leaf.op in _FUNCTIONS and "dropout" not in leaf.origin.call:
            made = [node for node in graph.static if node.origin.number == leaf.origin.number]
            found.setdefault(leaf.size, []).append((leaf, made[-1]))
    return {size: samples[0] for size, samples in found.items() if len(samples) == 1}


def _range(leaf: Node, result: Node) -> tuple[int, int]:
    def at(value: float) -> int:
        return int(Replay(lambda node: torch.full(leaf.shape, value) if node is leaf else None).value(result).max())

    return at(0.0), at(1 - 1e-7)


def _in_words(leaf: Node, result: Node) -> str:
    if result.is_float or not leaf.origin.call.lower().startswith(("randint", "randomuniformint")):
        return f"{leaf.op} numbers"
    return "whole numbers from {} to {}".format(*_range(leaf, result))


def _edits(port: _Sample, reference: _Sample) -> list[Edit]:
    at = ways.call_of(port[1])
    name = called(syntax(at))
    if at and name.removesuffix("_like") == _FUNCTIONS[port[0].op] and reference[1].is_float:
        return [Replace(at, f"torch.{_FUNCTIONS[reference[0].op]}{'_like' * name.endswith('_like')}($args)")]
    if at and name == "randint" and not reference[1].is_float:
        (low, high), has_low = _range(*reference), len(syntax(at).args) != 2
        ends = {"low": (low, 0 if has_low else None), "high": (high + 1, int(has_low))}
        is_wrong = dict(zip(ends, map(int.__ne__, _range(*port), (low, high)), strict=True))
        return [SetArgument(at, end, str(value), position) for end, (value, position) in ends.items() if is_wrong[end]]
    return []
