"""Finding the cause of a failing segment, by trying edits until one brings the error down to rounding."""

from __future__ import annotations

import itertools
from dataclasses import replace

from portproof.diagnose import (
    axes,
    layers,
    loss_calls,
    naming,
    non_finite,
    norms,
    order,
    recurrence,
    repeats,
    resizing,
    scaling,
    windows,
)
from portproof.diagnose.editing import Cause
from portproof.diagnose.grafting import Difference, Site, port_part, reference_part, smallest_difference
from portproof.ir.code import in_words
from portproof.ir.node import Node
from portproof.ir.replay import Patches, ReplayError
from portproof.mapping import spread
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment, Trial

# These read the reference's own settings. What none of them mends is shrunk by grafting, and named in naming.py.
CAUSES: tuple[Cause, ...] = (
    non_finite.propose,
    windows.propose,
    norms.propose_epsilon,
    resizing.propose,
    norms.propose_statistic,
    axes.propose_order,
    recurrence.propose_both_ends,
    recurrence.propose,
    axes.propose_axis,
    axes.propose_per_sample,
    axes.propose_heads,
    order.propose,
    order.propose_outputs,
    scaling.propose_repeated,
)
LOSS_CAUSES: tuple[Cause, ...] = (loss_calls.propose_logits, loss_calls.propose_broadcast, loss_calls.propose_arguments)
MAX_PAIRS = 60
MAX_BEFORE_GRAFT = 3


class Search:
    def __init__(self) -> None:
        self._earlier: dict[object, Cause] = {}  # by the line that was blamed

    def repeat(self, segment: Segment) -> Diagnosis | None:
        causes = dict.fromkeys(self._earlier[key] for node in segment.port if (key := _line(node)) in self._earlier)
        for proposal in (proposal for cause in causes for proposal in cause(segment)):
            if (trial := segment.attempt(proposal.patches)) is not None and trial.is_complete:
                return _tried(proposal, trial) if trial.before > segment.tolerance else None
        return None

    def explain(self, segment: Segment) -> Diagnosis:
        if (again := repeats.explain(segment)) is not None:
            return again
        causes = (*LOSS_CAUSES, *CAUSES) if segment.alignment.pass_name == "losses" else CAUSES
        proposals = [(cause, proposal) for cause in causes for proposal in cause(segment)]
        partial = None
        for cause, proposal in proposals:
            trial = segment.attempt(proposal.patches)
            if trial is not None and (trial.is_complete or partial is None):
                self._earlier[_line(proposal.blamed[0])] = cause
                partial = _tried(proposal, trial)
                if trial.is_complete:
                    break
        found = (
            partial
            or _all_alike(segment, [proposal for _, proposal in proposals])
            or _first_of_two(segment, [proposal for _, proposal in proposals])
        )
        if found is not None:
            return replace(found, evidence={**_pictures(segment), **found.evidence})
        difference = smallest_difference(segment)
        if difference is None:
            return _beyond_repair(segment)
        if (behind := _with_a_graft(difference, [proposal for _, proposal in proposals])) is not None:
            return behind
        reader = difference.site.reader or difference.site.node
        feeds_loss = not reader.origin.in_model or (
            difference.ours.having("softmax", "sigmoid") and not segment.end.origin.in_model
        )
        moves = difference.ours.dynamic if not difference.ours.steps else []
        feeds_loss = feeds_loss and not (moves and all(node.origin.in_model for node in moves))
        return naming.name(difference, segment.alignment.pass_name == "losses" and bool(feeds_loss))


def _line(node: Node) -> object:
    origin = node.origin
    return node.op, origin.built_at[:1] if origin.stock else origin.places[:1]


def _tried(proposal: Diagnosis, trial: Trial) -> Diagnosis:
    return replace(proposal, error=trial.before, error_after_fix=trial.after)


def _all_alike(segment: Segment, proposals: list[Diagnosis]) -> Diagnosis | None:
    """A function that is called several times in a segment is wrong each time; so may copies of a line be."""
    groups: dict[object, list[Diagnosis]] = {}
    for proposal in proposals:
        groups.setdefault((_line(proposal.blamed[0]), proposal.fix), []).append(proposal)
    for proposal in proposals:
        groups.setdefault(proposal.fix, []).append(proposal)
    for group in dict.fromkeys(tuple(group) for group in groups.values() if len(group) > 1):
        patches = {node: edit for proposal in group for node, edit in proposal.patches.items()}
        if (trial := segment.attempt(patches)) is not None:
            blamed = (*(proposal.blamed[0] for proposal in group), *group[0].blamed[1:])
            return _tried(replace(group[0], patches=patches, blamed=blamed), trial)
    return None


def _first_of_two(segment: Segment, proposals: list[Diagnosis]) -> Diagnosis | None:
    """Two faults with no cut point between them. The second is found by itself once the first is mended."""
    pairs = ((a, b) for a, b in itertools.combinations(proposals, 2) if a.cause != b.cause)
    for first, second in itertools.islice(pairs, MAX_PAIRS):
        both = _together(segment, first.patches, second.patches)
        if both is not None and (trial := segment.attempt(both)) is not None and trial.is_complete:
            return _tried(first, trial)
    return None


def _with_a_graft(difference: Difference, proposals: list[Diagnosis]) -> Diagnosis | None:
    """Two faults again, one of which has no setting: an edit counts if it leaves less for a graft to replace."""
    inside = [proposal for proposal in proposals if proposal.blamed[0] in difference.ours.nodes]
    for proposal in inside[:MAX_BEFORE_GRAFT] if len(difference.ours.steps) > 1 else ():
        with difference.segment.mended(proposal.patches) as segment:
            rest = smallest_difference(segment)
        if rest and rest.trial.is_complete and proposal.patches.keys().isdisjoint(rest.ours.nodes):
            return _tried(proposal, Trial(difference.trial.before, rest.trial.after, True))
    return None


def _together(segment: Segment, first: Patches, second: Patches) -> Patches | None:
    both = {**first, **second}
    for node in first.keys() & second.keys():
        now = segment.now(node)
        if not first[node].function is second[node].function is now.function:
            return None
        changes = {key: value for key, value in second[node].arguments.items() if value != now.arguments.get(key)}
        both[node] = first[node].changed(**changes)
    return both


def _pictures(segment: Segment) -> dict[str, object]:
    try:
        ours, theirs = segment.value(segment.end), segment.value(segment.goal)
    except ReplayError:
        return {}
    if ours.numel() != theirs.numel():
        return {}
    return spread.pictures(ours, segment.compare(ours, theirs)[1].apply(theirs, ours.shape))


def _beyond_repair(segment: Segment) -> Diagnosis:
    """The two results have different sizes. The shapes themselves are the evidence."""
    ours, theirs = port_part(segment, segment.end), reference_part(segment, segment.goal)
    error, layout = segment.error()
    difference = Difference(segment, Site(segment.end, None), layout, ours, theirs, {}, Trial(error, error, False))
    problem = f"The result has shape {segment.end.shape} in {{layers}}; the reference's has {segment.goal.shape}."
    found = layers.unpaired(difference) or Diagnosis(
        "unexplained", problem, "", in_words(ours.dynamic), in_words(theirs.dynamic)
    )
    return replace(naming.completed(found, difference), error=None, error_after_fix=None)
