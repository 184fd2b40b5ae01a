"""Two of the network's results that the loss reads in each other's place, as a VAE's mean and log-variance."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from portproof.checks.passes import AlignedPass
from portproof.ir.lines import interleaved
from portproof.ir.node import Node
from portproof.ir.replay import Replay, ReplayError
from portproof.mapping.alignment import Alignment
from portproof.report.finding import Finding

_TRIALS = 6


def as_one_swap(aligned: AlignedPass, findings: Sequence[Finding]) -> Finding | None:
    """The finding to give instead, if exchanging two results mends every term. Each use looks like a wrong formula."""
    alignment, sweep = aligned.alignment, aligned.sweep
    if alignment.unexamined or not any(each.cause == "loss-formula" for each in findings):
        return None
    graph = alignment.port.graph
    readers = [node for node in graph.live if not node.origin.in_model]
    read = dict.fromkeys(item for node in readers for item in node.inputs)
    results = [node for node in read if node.origin.in_model and not node.is_leaf and node not in graph.static]
    in_model = {node: edit for node, edit in alignment.patches.items() if node.origin.in_model}
    draws = _unpaired_draws(alignment)
    pairs = ((a, b) for a, b in itertools.combinations(results, 2) if a.shape == b.shape)
    for a, b in itertools.islice(pairs, _TRIALS):
        edits = {node: node.rewired({a: b, b: a}) for node in readers if a in node.inputs or b in node.inputs}
        replay = Replay(lambda node: sweep.leaves(draws.get(node, node)), in_model | edits)
        try:
            error = max(goal.error(replay.value(goal.end), sweep.value(goal.reference)) for goal in alignment.goals)
        except ReplayError:
            continue
        if error <= 10 * aligned.tolerance:
            return _finding(aligned, (a, b), findings, error)
    return None


def _unpaired_draws(alignment: Alignment) -> dict[Node, Node]:
    """Noise that is scaled by the wrong tensor finds no partner, so it takes the reference's in turn."""
    ours, theirs = (
        [node for node in side.graph.leaves("draw") if not alignment.draws.of(node)]
        for side in (alignment.port, alignment.reference)
    )
    return {a: b for a, b in zip(ours, theirs, strict=False) if (a.op, a.shape) == (b.op, b.shape)}


def _finding(aligned: AlignedPass, pair: tuple[Node, Node], findings: Sequence[Finding], after: float) -> Finding:
    names = tuple(map(aligned.alignment.port.node_name, pair))
    return Finding(
        "loss-arguments",
        "error",
        "losses",
        f"The loss reads the results of {names[0]} and {names[1]} in each other's place.",
        "Exchange them where losses() unpacks them or passes them on.",
        confirmed=True,
        port=names,
        where=interleaved([pair[0].origin.places[-1:], *(each.where for each in findings)]),
        reference_where=interleaved(each.reference_where for each in findings),
        error=max((each.error for each in findings if each.error is not None), default=None),
        error_after_fix=after,
    )
