"""scale: a constant factor or offset, found by solving for it. In a loss it is loss-scale."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from portproof.diagnose import ways
from portproof.diagnose.causes import loss_scale
from portproof.diagnose.constants import constant_words, constants, formula
from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.diagnose.grafting import Difference, replacing
from portproof.diagnose.ways import Ways
from portproof.ir.code import number
from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import VIEWS, number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.elements import behind_views
from portproof.mapping.matching import relative_error
from portproof.mapping.segment import Segment
from portproof.source.edits import SetArgument

_FITS = 2e-5


def propose(segment: Segment) -> Iterator[Diagnosis]:
    """A wrong constant on a line that runs once for each head. No single graft reaches them all."""
    calls: dict[object, dict[int, Node]] = {}
    for node in port_nodes(segment, "elementwise"):
        if node.origin.in_model and node.index >= 0 and (factor := _factor(segment.now(node))):
            calls.setdefault((node.origin.places[:1], factor), {})[node.origin.number] = node
    wanted = {factor: node for node in reference_nodes(segment, "elementwise") if (factor := _factor(node))}
    for node in (node for line in calls.values() if len(line) > 1 for node in line.values()):
        now = segment.now(node)
        for factor, other in wanted.items():
            if not math.isclose(factor, used := _factor(now) or 0, rel_tol=1e-6):
                does = [f"multiplies by {number(each)}" for each in (used, factor)]
                problem = f"The values are off by a constant in {{layers}}: {number(used)} for {number(factor)}."
                fix = f"Multiply by {number(factor)}, which is to divide by {number(1 / factor)}."
                own = ways.replaced(node, f"{{}} * {number(factor)}")
                edit = {node: now.changed(other=factor if now.op == "mul" else 1 / factor)}
                yield Diagnosis(
                    "scale",
                    problem,
                    fix,
                    does[0],
                    does[1],
                    (node,),
                    (other,),
                    edit,
                    True,
                    group=fix,
                    line="call",
                    ways=own,
                )


def _factor(node: Node) -> float | None:
    constant = number_in(node.arguments["other"]) if node.op in ("mul", "div") else None
    return constant if not constant or node.op == "mul" else 1 / constant


def explain(difference: Difference) -> Diagnosis | None:
    values, in_loss = difference.values(), difference.in_loss
    # Any two numbers differ by a factor. With no second probe to try it on, only a short way is believed.
    is_blind = difference.segment.goal.size <= 8 and not difference.segment.has_witness
    if values is None or (is_blind and len(difference.theirs.steps) > 3):
        return None
    ours, theirs = (value.double() for value in values)
    axis = _channel_axis(difference, ours)
    sources = ancestry(difference.ours.inputs, lambda node: node.kind not in ("elementwise", "move"))[1]
    is_input = [node.kind for node in sources if node.kind != "constant"] == ["input"]
    for order, factor, offset in _fits(ours, theirs, axis if is_input else None):

        def mend(x: torch.Tensor, order: Any = order, factor: Any = factor, offset: Any = offset) -> torch.Tensor:
            return (x if order is None else x.index_select(axis, torch.tensor(order))) * factor.to(x) + offset.to(x)

        # In a loss, 1 - x for x is another formula, and no weighting.
        if relative_error(mend(ours), theirs) > _FITS or (in_loss and ours.numel() > 1 and bool(offset.any())):
            continue
        site = difference.site
        source = site.node if site.reader else difference.segment.now(site.node).changed()
        patches = replacing(difference.segment, site, applied(mend, site.node, source))
        trial = difference.segment.attempt(patches, (site.node, behind_views(difference.theirs.result)))
        if trial is not None:
            found = (
                loss_scale.worded(difference, factor, offset) if in_loss else _worded(difference, order, factor, offset)
            )
            after = trial.after if found.confirmed else None
            return replace(found, patches=patches, error=trial.before, error_after_fix=after)
    return None


def _channel_axis(difference: Difference, value: torch.Tensor) -> int:
    reader = difference.site.reader
    return value.dim() - 1 if reader is not None and reader.kind == "matmul" else min(1, value.dim() - 1)


def _fits(
    ours: torch.Tensor, theirs: torch.Tensor, axis: int | None
) -> Iterator[tuple[tuple[int, ...] | None, torch.Tensor, torch.Tensor]]:
    """The simplest first: a factor, an offset, both, then both for each channel of an input, in any order."""
    zero, one = torch.zeros(()).double(), torch.ones(()).double()
    yield None, (ours * theirs).sum() / ours.square().sum(), zero
    yield None, one, (theirs - ours).mean()
    if ours.numel() > 8:
        yield None, *_line(ours, theirs, list(range(ours.dim())))
    if axis is not None and ours.dim() > 1 and ours.shape[axis] <= 4 and ours.numel() > 8 * ours.shape[axis]:
        others = [each for each in range(ours.dim()) if each != axis]
        for order in itertools.permutations(range(ours.shape[axis])):
            is_same = list(order) == sorted(order)
            yield None if is_same else order, *_line(ours.index_select(axis, torch.tensor(order)), theirs, others)


def _line(x: torch.Tensor, y: torch.Tensor, axes: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    centre, level = x.mean(axes, keepdim=True), y.mean(axes, keepdim=True)
    slope = ((x - centre) * (y - level)).sum(axes, keepdim=True) / (x - centre).square().sum(axes, keepdim=True)
    offset = level - slope * centre
    return slope, torch.where(offset.abs() < 1e-6 * y.abs().max(), 0, offset)


def _worded(difference: Difference, order: Any, factor: torch.Tensor, offset: torch.Tensor) -> Diagnosis:
    ours, theirs = difference.ours, difference.theirs
    wanted = formula(factor, offset, "x" if order is None else f"x[:, {list(order)}]")
    evidence, site = {}, difference.site
    own: Ways = {}
    if factor.numel() == offset.numel() == 1 and not ours.steps and not _is_a_size(difference, factor):
        own = ways.inserted(site.node, site.reader, formula(factor, offset, "{}"), "")
    if site.node.origin.call == "scaled_dot_product_attention" and (at := ways.call_of(site.node)):
        own = {"default": [SetArgument(at, "scale", None)], "none": [SetArgument(at, "scale", "1.0")]}
    if (
        len(ours.inputs) == 1
        and ours.inputs[0].kind == "input"
        and all(node.kind == "elementwise" for node in ours.steps)
    ):
        evidence["input_transform"] = _input_transform(difference)
    cause = "scale" if order is None else "channel-order"
    what = "The values are off by a constant" if order is None else "The channels are in another order"
    blamed = (*constants(ours), *reversed(ours.having("reduce", "flip", "index")))
    return Diagnosis(
        cause,
        f"{what} in {{layers}}: the reference has {wanted} where the port has x.",
        f"Use {wanted} here, or correct the constant to that effect.",
        constant_words(ours),
        constant_words(theirs),
        blamed,
        confirmed=not _is_a_size(difference, factor),
        group=wanted,
        ways=own,
        line="call",
        evidence={key: value for key, value in evidence.items() if value},
    )


def _is_a_size(difference: Difference, factor: torch.Tensor) -> bool:
    """A sum for a mean is off by a count, which holds for the probe's sizes only."""
    ratio = max(size := abs(float(factor.flatten()[0])), 1 / (size or 1))
    reductions = [
        node
        for part in (difference.ours, difference.theirs)
        for node in (*part.inputs, *part.steps)
        if node.kind == "reduce"
    ]
    return any(math.isclose(ratio, node.inputs[0].size / max(node.size, 1), rel_tol=1e-4) for node in reductions)


def _input_transform(difference: Difference) -> dict[str, Any] | None:
    """What preprocessing would have to do to an input for the two models to agree."""
    values, source = difference.values(), difference.ours.inputs[0]
    raw = difference.segment.value(source).double()
    if values is None or values[0].shape != raw.shape or any(node.op in VIEWS for node in difference.ours.dynamic):
        return None
    axis = _channel_axis(difference, raw)
    others = [each for each in range(raw.dim()) if each != axis]
    ours, theirs = (value.double() for value in values)
    own_slope, own_offset = _line(raw, ours, others)
    if relative_error(raw * own_slope + own_offset, ours) > _FITS:
        return None
    wanted, count = (theirs - own_offset) / own_slope, raw.shape[axis]
    for order in itertools.permutations(range(count)) if count <= 4 else [tuple(range(count))]:
        ordered = raw.index_select(axis, torch.tensor(order))
        slope, offset = _line(ordered, wanted, others)
        if relative_error(ordered * slope + offset, wanted) <= _FITS:
            return {
                "input": source.name,
                "order": list(order),
                "scale": slope.flatten().tolist(),
                "offset": offset.flatten().tolist(),
            }
    return None
