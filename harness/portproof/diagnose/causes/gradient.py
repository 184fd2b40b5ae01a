"""gradient: the values agree, and their gradients do not. Found by patches that change only the backward pass."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from portproof.checks.losses.backward import Backward, GradientMismatch
from portproof.diagnose import ways
from portproof.diagnose.causes import soft_labels
from portproof.diagnose.grafting import Site, described, replacing
from portproof.diagnose.ways import Ways
from portproof.ir.code import as_code, in_words, spelling
from portproof.ir.node import Node, ancestry
from portproof.ir.place import Place
from portproof.ir.replay import Patches, ReplayError
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.elements import behind_views
from portproof.mapping.segment import Segment
from portproof.mapping.sweep import Sweep
from portproof.source import reading
from portproof.source.edits import Replace

MAX_ROUNDS = 12
_FLAT = frozenset({"round", "floor", "ceil", "sign", "trunc", "cast"})


def explain(backward: Backward, mismatches: list[GradientMismatch], tolerance: float) -> list[Diagnosis]:
    patches: dict[Node, Node] = {}
    found: list[Diagnosis] = []
    before, left = max(each.error for each in mismatches), mismatches
    for _ in range(MAX_ROUNDS):
        layers = backward.differing_cut_points(backward.port(patches), tolerance)
        for proposal in (
            *_restored(backward, patches),
            *_padding_rows(backward, patches),
            *_grafted(backward, layers[:1], patches),
        ):
            tried = {**patches, **proposal.patches}
            try:
                gradients = backward.port(tried)
            except (ReplayError, RuntimeError):
                continue
            rest = list(backward.mismatches(gradients, tolerance, tried))
            later = backward.differing_cut_points(gradients, tolerance)
            if (
                not rest
                or (len(rest) <= len(left) and set(later) < set(layers))
                or (len(rest) < len(left) and not later)
            ):
                patches, left = tried, rest
                found.append(proposal)
                break
        else:
            break
        if not left:
            after = max((each.error for each in backward.mismatches(gradients, 0.0, patches)), default=0.0)
            return [replace(each, error=before, error_after_fix=after if each.confirmed else None) for each in found]
    return [replace(each, error=before, confirmed=False) for each in found] or [_unexplained(backward, mismatches)]


def _line(node: Node) -> object:
    return node.origin.places[:1], node.origin.call


def _restored(backward: Backward, patches: Patches) -> Iterator[Diagnosis]:
    """Let the gradient through again, at each line that stops it."""
    graph = backward.sweep.alignment.port.graph
    learnt: set[Node] = set()
    groups: dict[object, list[Node]] = {}
    for node in graph.live:
        if (node.kind == "weight" and backward.sweep.alignment.port.is_trainable(node)) or not learnt.isdisjoint(
            node.inputs
        ):
            learnt.add(node)
            if node.is_float and not node.is_leaf and node not in patches and (node.op == "detach" or not node.tracked):
                outermost = node.origin.places[-1:]
                groups.setdefault(_line(node) if node.tracked else outermost, []).append(node)
    for nodes in list(groups.values())[:8]:
        now = [backward.sweep.alignment.now(node) for node in nodes]
        through = [
            replace(each, function=torch.ops.aten.alias.default) if each.op == "detach" else each for each in now
        ]
        edits = {node: replace(each, tracked=True, index=-1) for node, each in zip(nodes, through, strict=True)}
        how, fix, own, places = _stopped_by(nodes[0])
        within = f" in {nodes[0].origin.layer}" * bool(nodes[0].origin.layer)
        problem = f"The gradient is cut off by `{how}`{within}; in the reference it flows on."
        does = ("stops the gradient here", "lets it through")
        yield Diagnosis(
            "gradient", problem, fix, *does, (nodes[0],), (), edits, True, line="call", places=places, ways=own
        )


def _stopped_by(node: Node) -> tuple[str, str, Ways, tuple[Place, ...]]:
    """What the user wrote, the fix, its edits, and the lines to show if they are not the node's."""
    at = ways.call_of(node)
    written = reading.syntax(at)
    if at and reading.called(written) == "sample":
        return ".sample()", "Use `.rsample()`.", {"reparametrised": [Replace(at, "$receiver.rsample($args)")]}, (at,)
    if node.tracked:
        how = ".data" if getattr(written, "attr", "") == "data" else ".detach()"
        return how, f"Remove the `{how}`.", ways.removed([node]), ()
    blocks = _no_grad_lines(node)
    own = {"switched on": [Replace(block, "torch.enable_grad()") for block in blocks]} if blocks else {}
    return "torch.no_grad()", "Remove the `torch.no_grad()`.", own, (*blocks, *node.origin.places[::-1])


def _no_grad_lines(node: Node) -> list[Place]:
    for place in (place for place in node.origin.places if not place.library):
        file = reading.read(place.file)
        for block in (each for each in file.around(file.at(place) or file.tree) if isinstance(each, ast.With)):
            return [
                file.place(item.context_expr) for item in block.items if reading.called(item.context_expr) == "no_grad"
            ]
    return []


def _padding_rows(backward: Backward, patches: Patches) -> Iterator[Diagnosis]:
    for node in backward.sweep.alignment.port.graph.live:
        if node.op == "embedding" and node.arguments["padding_idx"] >= 0 and node not in patches:
            row = node.arguments["padding_idx"]
            problem = f"Row {row} of {{layers}} gets no gradient; the reference's does."
            fix = "Leave padding_idx out: it freezes the row, and masks nothing."
            edit = {node: node.changed(padding_idx=-1)}
            own = {"left out": [ways.argument(at, "padding_idx", None)]} if (at := ways.settings_of(node)) else {}
            yield Diagnosis(
                "gradient",
                problem,
                fix,
                f"has padding_idx={row}",
                "trains every row",
                (node,),
                (),
                edit,
                True,
                ways=own,
            )


def _grafted(backward: Backward, layers: list[Node], patches: Patches) -> Iterator[Diagnosis]:
    """Put the reference's operations between a layer whose gradient is wrong and whatever reads its result."""
    sweep, alignment = backward.sweep, backward.sweep.alignment
    ends = [(goal.end, goal.end.inputs[0], goal.reference) for group in backward.groups for goal in group]
    for unit, options in alignment.pairer.partners.items():
        if unit.end in backward.cut_points and unit.operand and options[0].reference.operand:
            ends.append((unit.site, unit.operand, options[0].reference.operand))
    proposals = []
    for reader, ours, theirs in ends if layers else ():
        segment = Segment(alignment, sweep.leaves, backward.cut_points, reader, theirs)
        inside, boundary = ancestry([ours], lambda node: node in backward.cut_points or node.is_leaf, alignment.reads)
        error, layout = Segment(alignment, sweep.leaves, sweep.cuts, ours, theirs).error()
        if layers[0] in boundary and error <= 1e-3 and reader not in patches:
            edit = replacing(segment, Site(ours, reader), segment.graft(theirs, layout, ours.shape, reader))
            proposals.append(replace(_worded(inside, segment.reference, layers[0], reader, sweep), patches=edit))
    yield from proposals
    if len(proposals) > 1:
        yield replace(proposals[0], patches={node: edit for each in proposals for node, edit in each.patches.items()})


def _worded(ours: list[Node], theirs: list[Node], layer: Node, reader: Node, sweep: Sweep) -> Diagnosis:
    if (found := soft_labels.explain(ours, theirs)) is not None:
        return found
    cuts, describe = sweep.cuts, functools.partial(described, sweep.alignment.reference)
    custom = [node for node in ours if node.kind == "custom"]
    flat = [node for node in ours if node.op in _FLAT and node.inputs[0].is_float]
    stops = [node for node in theirs if node.op == "detach"]
    counterparts = tuple(node for node in theirs if node.kind == "custom" or node in stops)[-1:]
    if custom:
        owner = custom[0].function.owner  # type: ignore[union-attr]
        places = (*_backward_lines(owner), *custom[0].origin.places)
        problem = f"{owner.__name__}.backward gives another gradient than the reference's."
        fix = "Return the reference's gradient for each argument of forward, in forward's order."
        return Diagnosis(
            "gradient",
            problem,
            fix,
            "its own backward",
            in_words(theirs[-8:]),
            (custom[0],),
            counterparts,
            places=places,
        )
    if flat and counterparts:
        problem = f"No gradient passes {spelling(flat[0])} in {{layers}}; the reference passes one straight through."
        fix = f"Use a straight-through estimator: x + ({spelling(flat[0])}(x) - x).detach()."
        return Diagnosis(
            "gradient",
            problem,
            fix,
            "gives no gradient",
            "passes the gradient on",
            (flat[0],),
            counterparts,
            line="call",
            ways=ways.replaced(flat[0], f"{{0}} + ({{0}}.{spelling(flat[0])}() - {{0}}).detach()"),
        )
    if any(node.inputs[0].op == "sub" for node in stops):
        problem = "The reference passes the gradient straight through before {layers}, and the port does not."
        fix = "Pass on x + (y - x).detach(), where y is what replaces x."
        does = ("gives x no gradient", "gives x the gradient of y")
        return Diagnosis("gradient", problem, fix, *does, (([layer, *ours])[-1], reader), counterparts, line="between")
    if stops:
        stopped = {behind_views(node) for node in stops}
        held = [node for node, cut in cuts.items() if behind_views(cut.reference) in stopped and node in (*ours, layer)]
        readers = [
            node
            for node in (*ours, reader)
            if not set(held).isdisjoint(map(behind_views, node.inputs)) and node.kind != "move"
        ]
        around = (held[-1], readers[-1]) if held and readers else (layer, reader)
        problem = "The reference stops the gradient at {layers}, and the port lets it through."
        does = ("lets the gradient through", "calls stop_gradient")
        return Diagnosis(
            "gradient",
            problem,
            "Call .detach() on that tensor.",
            *does,
            around,
            counterparts,
            line="between",
            group="detach",
        )
    steps = [node for node in ours if node.kind != "move" or node.op == "detach"]
    problem = "The values agree, but the gradient through {layers} does not."
    fix = f"Compute it as the reference does: {as_code(theirs, describe)}."
    blamed = tuple(sorted(steps, key=lambda node: node.op != "detach")) or (layer, reader)
    return Diagnosis(
        "gradient",
        problem,
        fix,
        in_words(ours),
        in_words(theirs),
        blamed,
        counterparts,
        line="call" if steps else "between",
    )


def _backward_lines(owner: type) -> list[Place]:
    """The last line of a custom backward, which returns the gradients, then its others."""
    code = owner.backward.__code__  # type: ignore[attr-defined]
    lines = sorted({line for _, _, line in code.co_lines() if line and line > code.co_firstlineno + 1}, reverse=True)
    return [Place(code.co_filename, line) for line in lines[:2]]


def _unexplained(backward: Backward, mismatches: list[GradientMismatch]) -> Diagnosis:
    port = backward.sweep.alignment.port
    worst = max(
        mismatches,
        key=lambda each: max((unit.site.index for unit in port.using.get(each.link.port.leaf.name, ())), default=0),
    )
    name = worst.link.port.leaf.name
    sites = tuple(unit.site for unit in port.using.get(name, ()))[:1]
    if not worst.is_finite:
        return _non_finite(backward, sites)
    others = len({each.link.port.leaf.name for each in mismatches}) - 1
    problem = f"The gradient of {name} differs from the reference's{f', as do {others} more' * bool(others)}."
    return Diagnosis(
        "gradient",
        problem,
        "Look at what reads this layer's result, and at its weights' own use.",
        blamed=sites,
        error=worst.error,
    )


def _non_finite(backward: Backward, sites: tuple[Node, ...]) -> Diagnosis:
    """A finite value can have an infinite slope, as the root of zero has."""
    sweep = backward.sweep
    steep = [
        node
        for node in sweep.alignment.port.graph.live
        if node.op in ("sqrt", "pow", "log", "rsqrt", "acos", "asin", "std", "div")
    ]
    blamed = tuple(node for node in reversed(steep) if bool((sweep.value(node.inputs[-1]) == 0).any())) or sites
    problem = "The backward pass gives NaN or infinity at {layers}, where the reference's stays finite."
    return Diagnosis(
        "non-finite",
        problem,
        "Keep its argument away from zero, as the reference does.",
        blamed=blamed[:1],
        confirmed=True,
        line="call",
    )
