"""From diagnoses to findings: one for each mistake, with the user's lines."""

from __future__ import annotations

import itertools
import linecache
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from portproof.ir.lines import interleaved, places_of, user_call
from portproof.ir.node import Node
from portproof.ir.place import Place
from portproof.mapping.alignment import Alignment
from portproof.mapping.cells import behind_moves
from portproof.mapping.diagnosis import Diagnosis
from portproof.report.finding import Finding
from portproof.report.text import some_of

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
HEAD_COUNT = "heads"  # the `alike` of that mistake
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
            return {(diagnosis.cause, diagnosis.alike, _spot(diagnosis.blamed[0]))} | {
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
    alike = earlier if fails else ()
    known = {spot for each in earlier for spot in each.spots}
    segments = {each.segment for each in alike} - {None}
    located = [each for diagnosis in diagnoses if (each := Located(diagnosis, alignment)).segment not in segments]
    mended = {spot for each in alike for spot in each.spots}
    located = [
        each
        for each in located
        if each.diagnosis.cause != "loss-formula" or mended.isdisjoint(map(_spot, each.diagnosis.blamed))
    ]
    modes = {spot for each in earlier for spot in each.spots if each.diagnosis.cause == "mode"}
    same_cause = {(each.diagnosis.cause, each.diagnosis.alike) for each in alike if each.diagnosis.alike}
    return [
        each
        for each in located
        if (each.spots - modes).isdisjoint(known) and (each.diagnosis.cause, each.diagnosis.alike) not in same_cause
    ]


def _between(before: Node, after: Node) -> list[Sequence[Place]]:
    """What is left out belongs in the function that calls both neighbours."""
    stacks = [list(node.origin.places) for node in (after, before)]
    while all(stacks) and stacks[0][-1] == stacks[1][-1]:
        shared = [stack.pop() for stack in stacks][:1]
        if not all(stacks):
            return [(*node.origin.built_at[:1], *shared) if node.origin.stock else shared for node in (after, before)]
    return [stacks[0][::-1], [*stacks[1][::-1][:1], *_returns_after(stacks[1]), *stacks[1][::-1][1:]]]


def _returns_after(stack: Sequence[Place]) -> Iterator[Place]:
    """`return y` for `return x + y` runs no operation, and so is on no stack."""
    for place in reversed(stack):
        following = (line for line in range(place.line, place.line + 4) if _is_return(place.file, line))
        if (line := next(following, place.line)) != place.line:
            yield Place(place.file, line, place.library)
            return


def returning(node: Node) -> tuple[Place, ...]:
    """The next `return` of each function that was running when this node was made, the outermost first."""
    stack = [place for place in reversed(node.origin.places) if not place.library]
    lines = [next((n for n in range(p.line, p.line + 40) if _is_return(p.file, n)), p.line) for p in stack]
    return tuple(Place(place.file, line) for place, line in zip(stack, lines, strict=True))


def _is_return(file: str, line: int) -> bool:
    return linecache.getline(file, line).lstrip().startswith("return ")


def where(diagnosis: Diagnosis) -> tuple[Place, ...]:
    if diagnosis.line == "between" and len(diagnosis.blamed) == 2:
        return interleaved([*_between(*diagnosis.blamed), *map(user_call, diagnosis.blamed)])
    lists = list(dict.fromkeys(places_of(node, diagnosis.line) for node in diagnosis.blamed))
    return interleaved(lists[:3])


def findings(located: Sequence[Located], check: str) -> list[Finding]:
    groups: list[list[Located]] = []
    for each in _with_moved_layers(list(located)):
        group = next(
            (group for group in groups if any(_same_mistake(each, other) for other in group[-3:] + group[:1])), None
        )
        if group is None:
            groups.append([each])
        else:
            group.append(each)
    return [_finding(group, check) for group in groups]


def _same_mistake(first: Located, second: Located) -> bool:
    one, other = first.diagnosis, second.diagnosis
    # One of PyTorch's layers with a part too many, or with other heads, is wrong in several places within.
    calls = [{node.origin.number for node in each.blamed if node.origin.stock} for each in (one, other)]
    if calls[0] & calls[1] and {one.cause, other.cause} in ({"extra-layer", "wiring"}, {"layout"}):
        return True
    if one.cause != other.cause:
        return False
    # Once the heads are mended by a graft, they are joined as if there were still as many as before.
    layers = [{behind_moves(node).origin.layer for node in each.blamed} for each in (one, other)]
    if HEAD_COUNT in (one.alike, other.alike) and layers[0] & layers[1]:
        return True
    if one.cause == "bias" and len({each.fix.startswith("Use bias=") for each in (one, other)}) > 1:
        return False  # a layer's bias and a norm's weights are two settings, even in one segment
    if (one.alike and one.alike == other.alike) or (one.end is not None and one.end is other.end):
        return True
    lines = [where(each) for each in (one, other)]
    # Inside a library, the user's one call is the same for every layer.
    return lines[0][:1] == lines[1][:1] and [p for p in lines[0] if p.library] == [p for p in lines[1] if p.library]


def _with_moved_layers(located: list[Located]) -> list[Located]:
    def position(each: Located) -> int:
        last = max(node.index for node in each.diagnosis.blamed)
        return sum(unit.site.index <= last for unit in each.alignment.port.units)

    lone = [each for each in located if "lone" in each.diagnosis.evidence and each.diagnosis.blamed]
    for extra in [each for each in lone if each.diagnosis.evidence["lone"][0] == "extra"]:
        wanted = ("missing", extra.diagnosis.evidence["lone"][1])
        partners = [each for each in lone if each in located and each.diagnosis.evidence["lone"] == wanted]
        missing = min(partners, key=lambda each: abs(position(each) - position(extra)), default=None)
        if missing is None:
            continue
        first, last = sorted(map(position, (extra, missing)))
        # If every norm of a residual stream is on the other side of its sum, each but the ends pairs with a neighbour.
        skips = [each for each in located if each.diagnosis.cause == "wiring" and first <= position(each) <= last]
        skips = skips if wanted[1] == "norm" else []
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
    )


def _same_gap(first: Located, second: Located) -> bool:
    return "lone" in first.diagnosis.evidence and first.diagnosis.counterparts == second.diagnosis.counterparts


def _moved(extra: Located, missing: Located, is_late: bool) -> Diagnosis:
    gap, what = missing.diagnosis, extra.diagnosis.evidence["lone"][1]
    neighbour = extra.alignment.port.node_name(gap.blamed[-1])
    return replace(
        extra.diagnosis,
        cause="layer-order",
        problem=f"A layer ({what}) comes {'later' if is_late else 'earlier'} than in the reference: {{layers}}.",
        fix=f"Move it to just before {neighbour}.",
        port_does=f"applies it {'after' if is_late else 'well before'} {neighbour}",
        reference_does=f"applies it just before the counterpart of {neighbour}",
        counterparts=gap.counterparts,
        alike=what,
        evidence={
            "places": interleaved(
                [places_of(extra.diagnosis.blamed[0], "call")[:1], where(gap)[:1], where(extra.diagnosis), where(gap)]
            )
        },
    )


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
        layers = {
            fix: [each.alignment.port.node_name(named(each)) for each in group if each.diagnosis.fix == fix]
            for fix in fixes[:3]
        }
        fixes = [f"In {some_of(list(dict.fromkeys(names)), 1)}: {fix}" for fix, names in layers.items()]
    errors = [each.diagnosis.error for each in group if each.diagnosis.error is not None]
    after = [each.diagnosis.error_after_fix for each in group if each.diagnosis.error_after_fix is not None]
    is_mended = bool(after) and math.isfinite(max(after))
    return Finding(
        cause=first.cause,
        severity="error",
        check="architecture" if first.cause in STRUCTURAL and check == "forward" else check,
        message=first.problem.replace("{layers}", some_of(ours, 2) if ours else "the port"),
        fix=" ".join(fixes),
        confirmed=all(each.diagnosis.confirmed for each in group),
        port=ours,
        reference=theirs,
        where=interleaved(each.diagnosis.evidence.get("places") or where(each.diagnosis) for each in group),
        port_does=first.port_does,
        reference_does=first.reference_does,
        error=max(errors) if errors and math.isfinite(max(errors)) else None,
        error_after_fix=max(after) if is_mended else None,
        evidence={key: value for key, value in first.evidence.items() if key not in ("lone", "places")},
    )
