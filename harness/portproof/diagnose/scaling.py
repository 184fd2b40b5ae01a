"""A constant factor or offset, found by solving for it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.diagnose.grafting import Difference, Part, replacing
from portproof.ir.code import number
from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import number_in
from portproof.mapping.cells import VIEWS, behind_moves
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.matching import relative_error
from portproof.mapping.segment import Segment

_FITS = 2e-5
_SUM = 2  # ATen's code for reduction="sum"


def propose_repeated(segment: Segment) -> Iterator[Diagnosis]:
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
                edit = {node: now.changed(other=factor if now.op == "mul" else 1 / factor)}
                yield Diagnosis(
                    "scale", problem, fix, does[0], does[1], (node,), (other,), edit, alike=fix, line="call"
                )


def _factor(node: Node) -> float | None:
    constant = number_in(node.arguments["other"]) if node.op in ("mul", "div") else None
    return constant if not constant or node.op == "mul" else 1 / constant


def explain(difference: Difference, in_loss: bool) -> Diagnosis | None:
    values = difference.values()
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
        trial = difference.segment.attempt(patches, (site.node, behind_moves(difference.theirs.result)))
        if trial is not None:
            worded = _in_loss(difference, factor, offset) if in_loss else _worded(difference, order, factor, offset)
            return replace(worded, patches=patches, error=trial.before, error_after_fix=trial.after)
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


def _shown(values: torch.Tensor) -> str:
    numbers = [number(float(f"{value:.5g}")) for value in values.flatten().tolist()]
    return numbers[0] if len(set(numbers)) == 1 else f"({', '.join(numbers)})"


def _formula(factor: torch.Tensor, offset: torch.Tensor, subject: str = "x") -> str:
    scaled = subject if _shown(factor) == "1" else f"{subject} * {_shown(factor)}"
    return scaled if _shown(offset) == "0" else f"{scaled} + {_shown(offset)}"


def _constants(part: Part) -> list[Node]:
    """The operations with a constant in them, the last first."""
    scaling = part.having("mul", "div", "add", "sub", "rsub", "neg")
    static = part.side.graph.static
    varying = {node: [item for item in node.inputs if static.get(item) != frozenset()] for node in scaling}
    return [node for node in reversed(scaling) if len(varying[node]) == 1]


def _constant_words(part: Part) -> str:
    verbs = {"mul": "multiplies by", "div": "divides by", "add": "adds", "sub": "subtracts"}
    found = [
        (verbs[node.op], number_in(node.arguments["other"])) for node in reversed(_constants(part)) if node.op in verbs
    ]
    return (
        ", ".join(f"{verb} {'a constant' if value is None else number(value)}" for verb, value in found)
        or "does not scale"
    )


def _worded(difference: Difference, order: Any, factor: torch.Tensor, offset: torch.Tensor) -> Diagnosis:
    ours, theirs = difference.ours, difference.theirs
    formula = _formula(factor, offset, "x" if order is None else f"x[:, {list(order)}]")
    evidence = {}
    if (
        len(ours.inputs) == 1
        and ours.inputs[0].kind == "input"
        and all(node.kind == "elementwise" for node in ours.steps)
    ):
        evidence["input_transform"] = _input_transform(difference)
    cause = "scale" if order is None else "channel-order"
    what = "The values are off by a constant" if order is None else "The channels are in another order"
    blamed = (*_constants(ours), *reversed(ours.having("reduce", "flip", "index")))
    return Diagnosis(
        cause,
        f"{what} in {{layers}}: the reference has {formula} where the port has x.",
        f"Use {formula} here, or correct the constant to that effect.",
        _constant_words(ours),
        _constant_words(theirs),
        blamed,
        alike=formula,
        line="call",
        evidence={key: value for key, value in evidence.items() if value},
    )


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


def _in_loss(difference: Difference, factor: torch.Tensor, offset: torch.Tensor) -> Diagnosis:
    ours, theirs = difference.ours, difference.theirs
    ratio = 1 / float(factor.flatten()[0])
    for node in (node for node in reversed([*ours.inputs, *ours.steps]) if node.kind in ("reduce", "loss")):
        shape = node.inputs[0].shape
        counts = {
            node.inputs[0].size // max(node.size, 1),
            *shape,
            node.inputs[0].size // max(shape[0], 1) if shape else 1,
        }
        sums = node.op == "sum" or node.arguments.get("reduction") == _SUM
        for count in sorted(counts - {0, 1}, reverse=True):
            if abs((ratio / count if sums else ratio * count) - 1) < 1e-4:
                does = [f"sums over {count:,} cells", f"averages over {count:,} cells"][:: 1 if ratio > 1 else -1]
                problem = f"The loss {does[0]} where the reference {does[1]}."
                fix = (
                    f"{'Average' if ratio > 1 else 'Sum'} instead, or {'divide' if ratio > 1 else 'multiply'} "
                    f"by {count}."
                )
                return Diagnosis("loss-scale", problem, fix, does[0], does[1], (node, *_constants(ours)))
    formula = _formula(factor, offset, "term")
    blamed = (*_constants(ours), *reversed(ours.having("reduce", "loss")))
    problem = f"A loss term is weighted differently: the reference has {formula}."
    return Diagnosis(
        "loss-scale", problem, f"Use {formula}.", _constant_words(ours), _constant_words(theirs), blamed, line="call"
    )
