"""Finding the cause of a failing segment, by trying edits until one brings the error down to rounding."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

from portproof.diagnose import causes, repeats, ways
from portproof.diagnose.causes import Explainer, Proposer, noise
from portproof.diagnose.grafting import (
    Difference,
    Part,
    Site,
    as_the_reference,
    port_part,
    reference_part,
    smallest_difference,
)
from portproof.ir.code import in_words
from portproof.ir.node import Node, ancestry
from portproof.ir.replay import Patches, ReplayError
from portproof.mapping import spread
from portproof.mapping.diagnosis import Diagnosis, Graft
from portproof.mapping.segment import Segment, Trial

MAX_PAIRS = 60
MAX_BEFORE_GRAFT = 3


class Search:
    def __init__(self) -> None:
        self._earlier: dict[object, Proposer] = {}  # by the line that was blamed

    def repeat(self, segment: Segment) -> Diagnosis | None:
        earlier = dict.fromkeys(self._earlier[key] for node in segment.port if (key := _line(node)) in self._earlier)
        for proposal in (proposal for cause in earlier for proposal in cause(segment)):
            if (trial := segment.attempt(proposal.patches)) is not None and trial.is_complete:
                return _tried(proposal, trial) if trial.before > segment.tolerance else None
        return None

    def explain(self, segment: Segment) -> Diagnosis:
        if (again := repeats.explain(segment)) is not None:
            return again
        asked = causes.LOSS_PROPOSERS if segment.alignment.pass_name == "losses" else causes.PROPOSERS
        proposals = [(cause, proposal) for cause in asked for proposal in cause(segment)]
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
            or noise.of_another_kind(segment)
            or _all_at_once(segment, [proposal for _, proposal in proposals])
            or _first_of_two(segment, [proposal for _, proposal in proposals])
        )
        if found is not None:
            return replace(found, evidence={**_pictures(segment), **found.evidence})
        difference = smallest_difference(segment)
        if difference is None:
            return _beyond_repair(segment)
        if (behind := _with_a_graft(difference, [proposal for _, proposal in proposals])) is not None:
            return behind
        found = _named(difference, causes.LOSS_EXPLAINERS if difference.in_loss else causes.EXPLAINERS)
        assert found is not None  # the last of them fits anything
        return _completed(found, difference)


def _named(difference: Difference, explainers: Sequence[Explainer]) -> Diagnosis | None:
    for explainer in explainers:
        # A cause's measurements may not suit these tensors, such as complex ones.
        with contextlib.suppress(ReplayError, NotImplementedError):
            if (found := explainer(difference)) is not None:
                return found
    return None


def _completed(found: Diagnosis, difference: Difference) -> Diagnosis:
    """Fill in what a cause left unsaid. A graft confirms no fix, so it gives no error after one."""
    ours, theirs, site = difference.ours, difference.theirs, difference.site
    if not found.patches:
        found = replace(found, patches=difference.patches, error=difference.trial.before)
    is_omission = found.cause in ("scale", "activation", "missing-layer")
    moves = [node for node in ours.dynamic if not node.origin.stock and not is_omission]
    blamed = found.blamed or tuple(ours.steps or moves)
    if not blamed:
        reader = site.reader or next(iter(ours.side.graph.consumers.get(site.node, ())), site.node)
        found, blamed = replace(found, line="between"), (*ours.inputs[:1], reader)
    else:
        blamed = (*blamed[:2], *_fixed_tensors(ours, blamed), *blamed[2:])
    does = [in_words(part.dynamic) for part in (ours, theirs)]
    does = [ours.as_code, theirs.as_code] if does[0] == does[1] else does
    values = difference.values()
    return replace(
        found,
        blamed=blamed,
        counterparts=found.counterparts or tuple(theirs.steps or theirs.dynamic or [theirs.result]),
        port_does=found.port_does or does[0],
        reference_does=found.reference_does or does[1],
        fix=found.fix or as_the_reference(theirs),
        graft=found.graft or Graft(site.node, site.reader, theirs.result, difference.layout),
        evidence={**(spread.pictures(*values) if values else {}), **found.evidence},
    )


def _fixed_tensors(ours: Part, blamed: tuple[Node, ...]) -> list[Node]:
    """A wrong table or mask is mended where it is made."""
    held = [item for node in blamed for item in node.inputs if item in ours.side.graph.static]
    leaves = ancestry(held, lambda node: node.is_leaf)[1]
    return [leaf for leaf in leaves if leaf.origin.made_at and not ours.side.is_trainable(leaf)][:1]


def _line(node: Node) -> object:
    origin = node.origin
    return node.op, origin.built_at[:1] if origin.stock else origin.places[:1]


def _tried(proposal: Diagnosis, trial: Trial) -> Diagnosis:
    return replace(proposal, error=trial.before, error_after_fix=trial.after if proposal.confirmed else None)


def _all_at_once(segment: Segment, proposals: list[Diagnosis]) -> Diagnosis | None:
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
            own = ways.together(*(proposal.ways for proposal in group))
            return _tried(replace(group[0], patches=patches, blamed=blamed, ways=own), trial)
    return None


def _first_of_two(segment: Segment, proposals: list[Diagnosis]) -> Diagnosis | None:
    """Two faults with no cut point between them. The second is found by itself once the first is mended."""
    pairs = ((a, b) for a, b in itertools.combinations(proposals, 2) if a.cause != b.cause)
    for first, second in itertools.islice(pairs, MAX_PAIRS):
        both = _together(segment, first.patches, second.patches)
        if both is not None and (trial := segment.attempt(both)) is not None and trial.is_complete:
            return _tried(replace(first, confirmed=first.confirmed and second.confirmed), trial)
    return None


def _with_a_graft(difference: Difference, proposals: list[Diagnosis]) -> Diagnosis | None:
    """Two faults again, one of which has no setting: an edit counts if it leaves less for a graft to replace."""
    inside = [proposal for proposal in proposals if proposal.blamed[0] in difference.ours.nodes]
    for proposal in inside[:MAX_BEFORE_GRAFT] if len(difference.ours.steps) > 1 else ():
        with difference.segment.mended(proposal.patches) as segment:
            rest = smallest_difference(segment)
        if rest and rest.trial.is_complete and proposal.patches.keys().isdisjoint(rest.ours.nodes):
            return _tried(replace(proposal, confirmed=False), Trial(difference.trial.before, rest.trial.after, True))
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
    found = _named(difference, causes.BY_WEIGHTS) or Diagnosis("unexplained", problem, "", ours.as_code, theirs.as_code)
    return replace(_completed(found, difference), error=None)
