"""What each side's step does to large gradients before its optimizer sees them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np
import torch

from portproof.checks.updates.lines import one_of, setting_lines
from portproof.checks.updates.sides import Sides, number
from portproof.observe.hooks import hook_lines
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof_shared.training_probes import LOUD_GRADIENT, Description, sampled

_TOLERANCE = 2e-3


def clipping_findings(sides: Sides, misplaced: Finding | None) -> list[Finding]:
    """`misplaced` is the watcher's finding that the port clips when there is nothing to clip."""
    pairs = list(sides.updated_pairs())
    ours = {name: sides.port.weights[name]["clip"] for name, _ in pairs}
    theirs = {other: sides.reference.weights[other]["clip"] for _, other in pairs}
    port_sets, reference_sets = _sets(ours), _sets(theirs)
    # In the reference's names, the weights that each of the port's norms is taken over.
    covered = {key: {other for name in names for other in sides.pairs[name]} for key, names in port_sets.items()}

    @functools.cache
    def is_same_set(port_set: int, reference_set: int) -> bool:
        return {other for other in covered[port_set] if other in theirs} == set(reference_sets[reference_set])

    wrong, split = [], []
    for name, other in pairs:
        port, reference = ours[name], theirs[other]
        if port is None or reference is None:
            differs = port is not reference
        elif "other" in (port["kind"], reference["kind"]):
            differs = not sides.is_second(name) and _gap(sides, name) > 5 * _TOLERANCE
        else:
            # For a single number, a limit on its norm is a limit on its value.
            same_kind = port["kind"] == reference["kind"] or sides.port.patterns[name].size == 1
            differs = not same_kind or not math.isclose(port["limit"], reference["limit"], rel_tol=_TOLERANCE)
            if not differs and port["kind"] == reference["kind"] == "norm":
                members, others = port_sets[port["set"]], reference_sets[reference["set"]]
                if len(members) == len(others) == 1:
                    split += [name] * (sides.port.patterns[name].size != _size(sides, other))
                else:
                    differs = not is_same_set(port["set"], reference["set"])
        if differs:
            wrong.append((name, other))
    if wrong:
        name, other = wrong[0]
        does = _words(ours[name], port_sets), _words(theirs[other], reference_sets)
        return [_finding(sides, wrong, does, _fix(theirs[other], reference_sets), misplaced)]
    if not split:
        return []
    message = (
        f"Both sides clip each tensor's norm, but the port keeps {some_of(split)} fused or split otherwise than the "
        "reference, so the norms are taken over other cells. This matters only in steps that reach the limit."
    )
    fix = "To match exactly, clip the same pieces: each chunk of a fused gradient, or split ones together."
    return [sides.finding("framework", split, message, fix, "warning", where=sides.port.writes.gradients)]


def _size(sides: Sides, other: str) -> int:
    return math.prod(sides.comparison.reference.weights[other].shape)


def _sets(clips: Mapping[str, Description | None]) -> dict[int, list[str]]:
    sets: dict[int, list[str]] = {}
    for name, clip in clips.items():
        if clip and clip["kind"] == "norm":
            sets.setdefault(clip["set"], []).append(name)
    return sets


def _stored(sides: Sides, other: str) -> list[float]:
    clip = sides.reference.weights.get(other, {}).get("clip")
    return clip["cells"] if clip else (LOUD_GRADIENT * sampled(sides.reference_pattern(other), 32)).tolist()


def _gap(sides: Sides, name: str) -> float:
    arrived = sides.port.arrived[LOUD_GRADIENT].get(name)
    arrived = LOUD_GRADIENT * sides.port.patterns[name] if arrived is None else arrived
    return sides.stored_gap(name, arrived, lambda other: _stored(sides, other))


def _words(clip: Description | None, sets: Mapping[int, list[str]]) -> str:
    if clip is None:
        return "does not clip"
    if clip["kind"] == "other":
        return "changes large gradients in a way of its own"
    if clip["kind"] == "value":
        return f"clips each value to ±{number(clip['limit'])}"
    count = len(sets[clip["set"]])
    over = "each tensor's norm" if count == 1 else f"the joint norm of {count} tensors"
    return f"clips {over} to {number(clip['limit'])}"


def _fix(clip: Description | None, sets: Mapping[int, list[str]]) -> tuple[str, str, float]:
    """The advice, and the kind and limit with which to try it."""
    when = "Between backward() and optimizer.step(), "
    if clip is None:
        return "Remove the clipping.", "none", 0.0
    if clip["kind"] == "other":
        return when + "treat the gradients as the reference's step does.", "other", 0.0
    limit = number(clip["limit"])
    if clip["kind"] == "value":
        return f"{when}call nn.utils.clip_grad_value_(params, {limit}).", "value", clip["limit"]
    if len(sets[clip["set"]]) == 1:
        return f"{when}run `for p in params: nn.utils.clip_grad_norm_(p, {limit})`.", "each", clip["limit"]
    return f"{when}call nn.utils.clip_grad_norm_(params, {limit}).", "joint", clip["limit"]


def _tried(sides: Sides, name: str, kind: str, limit: float) -> float | None:
    """The difference that is left in one gradient once PyTorch's own function has clipped it as advised."""
    if kind == "other":
        return None
    names = [name]
    if kind == "joint":
        clips = {ours: sides.reference.weights[theirs]["clip"] or {} for ours, theirs in sides.updated_pairs()}
        names += [ours for ours, clip in clips.items() if ours != name and clip.get("set") == clips[name]["set"]]
    parameters = [torch.as_tensor(sides.port.patterns[ours]) for ours in names]
    for parameter in parameters:
        parameter.grad = LOUD_GRADIENT * parameter
    if kind != "none":
        (torch.nn.utils.clip_grad_value_ if kind == "value" else torch.nn.utils.clip_grad_norm_)(parameters, limit)
    return sides.stored_gap(name, np.asarray(parameters[0].grad), lambda theirs: _stored(sides, theirs))


def _finding(
    sides: Sides,
    wrong: list[tuple[str, str]],
    does: tuple[str, str],
    fix: tuple[str, str, float],
    misplaced: Finding | None,
) -> Finding:
    names = [name for name, _ in wrong]
    whole = [pair for pair in wrong if sides.port.patterns[pair[0]].size == _size(sides, pair[1])]
    name, _ = (whole or wrong)[0]
    message = f"The port {does[0]}; the reference {does[1]}."
    if does[0] == does[1]:
        message = f"Both sides clip, but not alike, at {some_of(names)}."
    limit = (sides.port.weights[name]["clip"] or {}).get("limit", 0.0)
    calls = [place for clip in sides.port.log.clips for place in clip.places[:2]] + sides.port.writes.gradients
    calls += hook_lines(sides.comparison.port.tensor(name))
    lines = setting_lines(list(dict.fromkeys(calls)), (), one_of([limit] * (not one_of([fix[2]])(limit))))
    return sides.finding(
        "clipping",
        names,
        f"{misplaced.message} The reference {does[1]}." if misplaced else message,
        fix[0],
        where=(*lines, *sides.step_lines()),
        port_does=does[0],
        reference_does=does[1],
        error=_gap(sides, name),
        error_after_fix=_tried(sides, name, *fix[1:]),
    )
