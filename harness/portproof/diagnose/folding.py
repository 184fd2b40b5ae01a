"""From diagnoses to findings: one for each mistake, with the user's lines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from portproof.diagnose import ways
from portproof.diagnose.causes.layers import NORM
from portproof.diagnose.causes.layout import HEAD_COUNT
from portproof.diagnose.places import reference_where, where
from portproof.diagnose.transplant import Transplants
from portproof.ir.lines import interleaved, places_of
from portproof.ir.node import Node
from portproof.ir.vocabulary import number_in
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.elements import behind_views
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof.source.edits import Candidate, Edit, Insert, Replace

STRUCTURAL = frozenset({"extra-layer", "missing-layer", "layer-shape", "layer-order", "wiring", "bias"})
_SETTINGS = (
    "layer-shape",
    "padding",
    "stride",
    "pooling",
    "resize",
    "dropout",
    "norm-epsilon",
    "norm-momentum",
    "norm-statistic",
)
_MOST_GRAFTS = 6  # lines of one finding that are written anew
_REBUILT = 3  # mistakes that no edit confirms
_NEARBY = 4  # units between an extra layer and a missing one of the same kind, for them to be one that moved


@dataclass(frozen=True, eq=False)
class Located:
    diagnosis: Diagnosis
    alignment: Alignment

    @property
    def segment(self) -> object:
        """Where the failing segment ends. Dropout and modes are told apart from what shows in evaluation mode."""
        end = self.diagnosis.end
        return (_spot(end), self.diagnosis.cause in ("dropout", "mode")) if end and end.origin.in_model else None

    @property
    def spots(self) -> set[object]:
        """What identifies this fault in another pass."""
        diagnosis = self.diagnosis
        if diagnosis.line == "between":
            return {(diagnosis.cause, diagnosis.group, _spot(diagnosis.blamed[0]))} | {
                _spot(node) for node in diagnosis.counterparts[-1:]
            }
        return {_spot(node) for node in diagnosis.blamed[:1]}


def _spot(node: Node) -> object:
    origin = node.origin
    return node.side, origin.layer, origin.call, origin.places[:1]


def unseen(
    alignment: Alignment, diagnoses: Iterable[Diagnosis], earlier: Sequence[Located], fails: bool
) -> list[Located]:
    """A later pass runs the same network, and so meets the same faults, if not always in the same guise.

    Unless the port `fails` already, only the very same operation counts as seen: an accepted finding hides nothing.
    """
    counted = earlier if fails else ()
    known = {spot for each in earlier for spot in each.spots}
    segments = {each.segment for each in counted} - {None}
    located = [each for diagnosis in diagnoses if (each := Located(diagnosis, alignment)).segment not in segments]
    if _is_rebuilt(counted):
        located = [each for each in located if not _is_a_guess(each.diagnosis)]
    mended = {spot for each in counted for spot in each.spots}
    located = [
        each
        for each in located
        if each.diagnosis.cause != "loss-formula" or mended.isdisjoint(map(_spot, each.diagnosis.blamed))
    ]
    modes = {spot for each in earlier for spot in each.spots if each.diagnosis.cause == "mode"}
    same_cause = {(each.diagnosis.cause, each.diagnosis.group) for each in counted if each.diagnosis.group}
    return [
        each
        for each in located
        if (each.spots - modes).isdisjoint(known) and (each.diagnosis.cause, each.diagnosis.group) not in same_cause
    ]


def _is_rebuilt(told: Sequence[Located]) -> bool:
    """With so many of the reference's parts grafted in, another pass is cut up otherwise, and grafts mislead."""
    guessed = {(each.diagnosis.cause, each.diagnosis.group) for each in told if _is_a_guess(each.diagnosis)}
    return len(guessed) >= _REBUILT


def _is_a_guess(diagnosis: Diagnosis) -> bool:
    """A graft, in a place that is not peculiar to training."""
    is_about_training = diagnosis.cause in ("dropout", "mode") or diagnosis.cause.startswith("loss-")
    return not diagnosis.confirmed and not is_about_training


def findings(located: Sequence[Located], check: str, transplants: Transplants | None = None) -> list[Finding]:
    groups: list[list[Located]] = []
    for each in _with_moved_layers(list(located)):
        group = next(
            (group for group in groups if any(_same_mistake(each, other) for other in group[-3:] + group[:1])), None
        )
        if group is None:
            groups.append([each])
        else:
            group.append(each)
    return [replace(_finding(group, check), candidates=tuple(_candidates(group, transplants))) for group in groups]


def _same_mistake(first: Located, second: Located) -> bool:
    one, other = first.diagnosis, second.diagnosis
    # One of PyTorch's layers with a part too many, or with other heads, is wrong in several places within.
    calls = [{node.origin.number for node in each.blamed if node.origin.stock} for each in (one, other)]
    if calls[0] & calls[1] and {one.cause, other.cause} in ({"extra-layer", "wiring"}, {"layout"}):
        return True
    if one.cause != other.cause:
        return False
    # Once the heads are mended by a graft, they are joined as if there were still as many as before.
    layers = [{behind_views(node).origin.layer for node in each.blamed} for each in (one, other)]
    if HEAD_COUNT in (one.group, other.group) and layers[0] & layers[1]:
        return True
    if one.cause == "bias" and one.group != other.group:
        return False  # a layer's bias and a norm's weights are two settings, even in one segment
    if (one.group and one.group == other.group) or (one.end is not None and one.end is other.end):
        return True
    lines = [where(each) for each in (one, other)]
    # Inside a library, the user's one call is the same for every layer.
    return lines[0][:1] == lines[1][:1] and [p for p in lines[0] if p.library] == [p for p in lines[1] if p.library]


def _with_moved_layers(located: list[Located]) -> list[Located]:
    def position(each: Located) -> int:
        last = max(node.index for node in each.diagnosis.blamed)
        return sum(unit.site.index <= last for unit in each.alignment.port.units)

    for extra in [each for each in located if each.diagnosis.extra and each.diagnosis.blamed]:
        kind = extra.diagnosis.extra
        partners = [each for each in located if each.diagnosis.missing == kind and each.diagnosis.blamed]
        missing = min(partners, key=lambda each: abs(position(each) - position(extra)), default=None)
        if missing is None:
            continue
        first, last = sorted(map(position, (extra, missing)))
        # If every norm of a residual stream is on the other side of its sum, each but the ends pairs with a neighbour.
        skips = [each for each in located if each.diagnosis.cause == "wiring" and first <= position(each) <= last]
        skips = skips if kind == NORM else []
        stops = sorted([first, last, *map(position, skips)])
        if all(after - before <= _NEARBY * (1 + bool(skips)) for before, after in itertools.pairwise(stops)):
            moved = _moved(extra, missing, position(extra) >= position(missing))
            located[located.index(extra)] = Located(
                _pre_or_post(moved, position(extra) == first) if skips else moved, extra.alignment
            )
            located = [each for each in located if each not in (missing, *skips) and not _same_gap(each, missing)]
    return located


def _pre_or_post(moved: Diagnosis, is_first: bool) -> Diagnosis:
    forms = ("x + block(norm(x))", "norm(x + block(x))")[:: 1 if is_first else -1]
    return replace(
        moved,
        problem=f"The norms come {'before' if is_first else 'after'} their residual blocks, from {{layers}} on.",
        fix=f"Write {forms[1]}; in PyTorch's Transformer layers, norm_first={not is_first}.",
        port_does=forms[0],
        reference_does=forms[1],
        ways={**ways.setting(moved.blamed[0], norm_first=not is_first), **moved.ways},
    )


def _same_gap(first: Located, second: Located) -> bool:
    return bool(first.diagnosis.missing) and first.diagnosis.counterparts == second.diagnosis.counterparts


def _moved(extra: Located, missing: Located, is_late: bool) -> Diagnosis:
    gap, what = missing.diagnosis, extra.diagnosis.extra
    layer = extra.diagnosis.blamed[0]
    neighbour = extra.alignment.port.node_name(gap.blamed[-1])
    return replace(
        extra.diagnosis,
        cause="layer-order",
        problem=f"A layer ({what}) comes {'later' if is_late else 'earlier'} than in the reference: {{layers}}.",
        fix=f"Move it to just before {neighbour}.",
        port_does=f"applies it {'after' if is_late else 'well before'} {neighbour}",
        reference_does=f"applies it just before the counterpart of {neighbour}",
        counterparts=gap.counterparts,
        group=what,
        extra="",
        places=interleaved([places_of(layer, "call")[:1], where(gap)[:1], where(extra.diagnosis), where(gap)]),
        ways=ways.moved(layer, gap.graft.ours, gap.graft.reader) if gap.graft else {},
        graft=None,
    )


def _candidates(group: list[Located], transplants: Transplants | None) -> Iterator[Candidate]:
    """Each mends as many of a finding's layers as can be mended."""
    parts: dict[object, dict[str, Sequence[Edit]]] = {}
    for diagnosis in (each.diagnosis for each in group if each.diagnosis.ways):
        # A layer that is missing before several readers is added once, in a statement that serves them all.
        known = parts.setdefault(diagnosis.counterparts if diagnosis.missing else diagnosis, {})
        both = {**diagnosis.ways, **known}
        order = sorted(both, key=lambda name: bool(known) and ways.IN_A_STATEMENT not in name)
        known.clear()
        known.update((name, both[name]) for name in order)
    for edits in ways.together(*parts.values()).values():
        yield Candidate(tuple(edits), group[0].diagnosis.beside_diff)
    if transplants is not None:
        # A guess that drops an epsilon may fit the probes; the reference's own formula fits all inputs.
        is_formula = group[0].diagnosis.cause == "loss-formula"
        by_line = {where(each.diagnosis)[:1]: each.diagnosis for each in reversed(group) if each.diagnosis.graft}
        grafted = list(by_line.values())[-_MOST_GRAFTS:]
        words = (
            "" if any(each.graft and each.graft.template for each in grafted) else "Compute it as the reference does."
        )
        for edits in ways.together(*filter(None, map(transplants.ways, grafted))).values():
            length = sum(len(edit.code) for edit in edits if isinstance(edit, Insert | Replace))
            yield Candidate(tuple(edits), words, doubt=min(length / 40, 3) - (3 if is_formula else 0))


def _finding(group: list[Located], check: str) -> Finding:
    first = group[0].diagnosis

    def named(each: Located) -> Node:
        return each.diagnosis.blamed[-1 if each.diagnosis.line == "between" else 0]

    ours = tuple(dict.fromkeys(each.alignment.port.node_name(named(each)) for each in group if each.diagnosis.blamed))
    theirs = tuple(
        dict.fromkeys(
            each.alignment.reference.node_name(node) for each in group for node in each.diagnosis.counterparts[-1:]
        )
    )
    fixes = list(dict.fromkeys(each.diagnosis.fix for each in group))
    if first.cause not in _SETTINGS:
        del fixes[1:]
    elif len(fixes) > 1:
        by_fix = {
            fix: [each.alignment.port.node_name(named(each)) for each in group if each.diagnosis.fix == fix]
            for fix in fixes[:3]
        }
        fixes = [f"In {some_of(list(dict.fromkeys(names)), 1)}: {fix}" for fix, names in by_fix.items()]
    errors = [each.diagnosis.error for each in group if each.diagnosis.error is not None]
    after = [each.diagnosis.error_after_fix for each in group if each.diagnosis.error_after_fix is not None]
    is_mended = len(after) == len(group) and math.isfinite(max(after))
    # A whole number may be a size, which is no constant to copy.
    constants = (number_in(value) for node in first.counterparts for value in node.arguments.values())
    layers = some_of([f"layer {name}" if name.isdigit() else name for name in ours], 2)
    return Finding(
        cause=first.cause,
        severity="error",
        check="architecture" if first.cause in STRUCTURAL and check == "forward" else check,
        message=first.problem.replace("{layers}", layers if ours else "the port"),
        fix=" ".join(fixes),
        confirmed=all(each.diagnosis.confirmed for each in group),
        port=ours,
        reference=theirs,
        where=interleaved(where(each.diagnosis) for each in group),
        reference_where=interleaved(reference_where(each.diagnosis, each.alignment) for each in group),
        port_does=first.port_does,
        reference_does=first.reference_does,
        error=max(errors) if errors and math.isfinite(max(errors)) else None,
        error_after_fix=max(after) if is_mended else None,
        evidence=dict(first.evidence),
        numbers=tuple(dict.fromkeys(each for each in constants if each and math.isfinite(each) and each % 1)),
    )
