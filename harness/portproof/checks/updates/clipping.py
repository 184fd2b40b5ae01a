"""What each side's step does to large gradients before its optimizer sees them."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from dataclasses import replace

from portproof.checks.updates import coverage, gradient
from portproof.checks.updates.lines import one_of, setting_lines, without_loop, wrong_numbers
from portproof.checks.updates.sides import Sides, number, side_by_side
from portproof.ir.place import Place
from portproof.ledger.distance import distance
from portproof.observe.events.order import order_findings
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof.source.edits import Edit, Insert, Move, Remove, Replace
from portproof.source.reading import read, syntax
from portproof_shared.training_probes import Description

SUBJECT = "clipping"
_LIMIT = 2e-3


def check(sides: Sides) -> list[Finding]:
    owed, pairs = sides.owe(SUBJECT), list(sides.updated_pairs())
    ours = {name: sides.treated.weights[name]["clip"] for name, _ in pairs}
    theirs = {other: sides.reference.weights[other]["clip"] for _, other in pairs}
    port, reference = sides.treated.samples["clipped"], sides.stored("clipped")
    pairs = [(name, other) for name, other in pairs if name in reference]
    if not pairs:
        owed.leave("No weight of the port's could be held to the reference's element by element.")
        return []
    if owed.compare(*side_by_side(port, reference, 0.0), _LIMIT):
        return []
    pairs = [(name, other) for name, other in pairs if distance(port[name], reference[name]) > _LIMIT]
    wrong = [(name, other) for name, other in pairs if not _is_same(ours[name], theirs[other], sides)]
    if wrong:
        return [_finding(sides, wrong, ours, theirs).explaining(owed)]
    names = [name for name, _ in pairs]
    if _count(sides.reference.weights, theirs[pairs[0][1]]) > 1:
        # One joint norm with one limit, over other weights: what differs is which weights learn.
        causes = sides.comparison.differing("architecture", "weights", "gradients")
        owed.follows |= causes | ({sides.owe(coverage.LEARNING).key} & sides.comparison.differing("updates"))
        if owed.follows:
            return []
        return [_finding(sides, pairs, ours, theirs).explaining(owed)]
    message = (
        f"Both sides clip each tensor's norm, but the port keeps {some_of(names)} fused or split otherwise than the "
        "reference, so the norms are taken over other elements. This matters only in steps that reach the limit."
    )
    fix = "To match exactly, clip the same pieces: each chunk of a fused gradient, or split ones together."
    return [sides.finding("framework", names, message, fix, "warning", where=sides.watch.gradients).explaining(owed)]


def weigh_hooks(sides: Sides) -> None:
    """A hook on the weights changes their gradients, but so may the reference's optimizer."""
    hooks = [each for each in sides.comparison.findings if "weight_hooks" in each.evidence]
    parts = [sides.owe(SUBJECT), sides.owe(gradient.SUBJECT)] if hooks else []
    if hooks and all(each.agrees or each.differs for each in parts):
        parts[0].stands_for(key for each in hooks for key in each.explains)


def _count(weights: Mapping[str, Description], clip: Description | None) -> int:
    """How many tensors are under this norm."""
    if not clip or clip["kind"] != "norm":
        return 0
    return sum((each["clip"] or {}).get("set") == clip["set"] for each in weights.values())


def _is_same(port: Description | None, reference: Description | None, sides: Sides) -> bool:
    """Whether both clip norms in one way, whatever the tensors under them."""
    if not port or not reference or not port["kind"] == reference["kind"] == "norm":
        return False
    is_joint = _count(sides.treated.weights, port) > 1, _count(sides.reference.weights, reference) > 1
    return is_joint[0] == is_joint[1] and math.isclose(port["limit"], reference["limit"], rel_tol=_LIMIT)


def _words(clip: Description | None, count: int) -> str:
    if clip is None:
        return "does not clip"
    if clip["kind"] == "other":
        return "changes large gradients in a way of its own"
    if clip["kind"] == "value":
        return f"clips each value to ±{number(clip['limit'])}"
    over = "each tensor's norm" if count == 1 else f"the joint norm of {count} tensors"
    return f"clips {over} to {number(clip['limit'])}"


def _code(clip: Description, count: int) -> str:
    limit = number(clip["limit"])
    if clip["kind"] == "norm" and count == 1:
        return f"for parameter in model.parameters():\n    nn.utils.clip_grad_norm_(parameter, {limit})"
    return f"nn.utils.clip_grad_{clip['kind']}_(model.parameters(), {limit})"


def _finding(
    sides: Sides,
    wrong: list[tuple[str, str]],
    ours: Mapping[str, Description | None],
    theirs: Mapping[str, Description | None],
) -> Finding:
    watch, names = sides.watch, [name for name, _ in wrong]
    # Of a single number, a limit on the norm is a limit on the value.
    name, other = max(wrong, key=lambda pair: min(sides.port.patterns[pair[0]].size, 2))
    port, reference = ours[name], theirs[other]
    count = _count(sides.reference.weights, reference)
    does = _words(port, _count(sides.treated.weights, port)), _words(reference, count)
    message = f"The port {does[0]}; the reference {does[1]}."
    if does[0] == does[1]:
        message = f"Both sides clip, but not in the same way, at {some_of(names)}."
    misplaced = [each for each in order_findings(watch.log, sides.port.names, "updates") if each.cause == "clipping"]
    message = f"{misplaced[0].message} The reference {does[1]}." if misplaced else message

    code = _code(reference, count) if reference and "limit" in reference else ""
    fix = "Treat the gradients as the reference's step does." if reference else "Remove the clipping."
    if code:
        fix = f"Between backward() and optimizer.step(), run `{' '.join(code.split())}`."
    clips = list(dict.fromkeys(place for clip in watch.log.clips for place in clip.places[:1]))
    calls = list(dict.fromkeys([*clips, *watch.gradients, *sides.hook_lines(name)]))
    limits = [(clip or {}).get("limit", 0.0) for clip in (port, reference)]
    is_wrong = one_of(limits[:1] * (not one_of(limits[1:])(limits[0])), _LIMIT)
    finding = sides.finding(
        "clipping", names, message, fix,
        where=(*setting_lines(calls, (), is_wrong), *sides.step_lines()),
        port_does=does[0], reference_does=does[1], error=sides.owe(SUBJECT).entry.error,
    )  # fmt: skip
    if (
        clips
        and limits[1]
        and (scale := sides.port.scales.get(name, 1.0)) < 1
        and one_of([limits[1] * scale], _LIMIT)(limits[0])
    ):
        return _while_scaled(sides, finding, clips[0], 1 / scale)
    if port and reference and port["kind"] == reference["kind"]:
        finding = finding.proposing(*(Replace(at, number(limits[1])) for at in wrong_numbers(calls, is_wrong)))
    for update in sides.watch.updates[:1]:
        finding = finding.proposing(*(Move(call, update) for call in clips * bool(misplaced)))
        removed: list[Edit] = [Remove(without_loop(call)) for call in clips]
        finding = finding.proposing(*removed, *[Insert(update, code)] * bool(code))
    return finding


def _while_scaled(sides: Sides, finding: Finding, clip: Place, scale: float) -> Finding:
    message = f"The port clips its gradients while they are still {scale:,.0f} times too large from loss scaling."
    finding = replace(finding, message=message, fix="Call scaler.unscale_(optimizer) before clipping.")
    for update in sides.watch.updates[:1]:
        call, file = syntax(update), read(update.file)
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.args:
            unscale = f"{file.code(call.func.value)}.unscale_({file.code(call.args[0])})"
            finding = finding.proposing(Insert(clip, unscale)).proposing(Move(clip, update))
    return finding
