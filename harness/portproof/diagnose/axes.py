"""The axis that an operation works along, and the order in which tensors are split and joined."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch

from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.diagnose.folding import HEAD_COUNT
from portproof.diagnose.grafting import Difference
from portproof.ir.code import spelling
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

_OVER_AXES: dict[str, Callable[..., torch.Tensor]] = {
    "mean": torch.mean, "sum": torch.sum, "max": torch.amax, "min": torch.amin,
}  # fmt: skip


def propose_axis(segment: Segment) -> Iterator[Diagnosis]:
    for node in port_nodes(segment, "softmax", "reduce"):
        now = segment.now(node)
        given, shape = now.arguments.get("dim"), now.inputs[0].shape
        if given is None or given == [] or not 1 < len(shape) < 6:
            continue
        ours = sorted(axis % len(shape) for axis in ([given] if isinstance(given, int) else given))
        counts = [1] if isinstance(given, int) else range(1, len(shape))
        for axes in (list(axes) for count in counts for axes in itertools.combinations(range(len(shape)), count)):
            if axes != ours and all(shape[axis] > 1 for axis in axes):
                shown = [str(each[0] if len(each) == 1 else tuple(each)) for each in (ours, axes)]
                does = [f"takes {spelling(now)} over axis {each} of the port's {shape}" for each in shown]
                problem = f"{spelling(now)} runs over the wrong axis in {{layers}}."
                edit = {node: now.changed(dim=axes[0] if isinstance(given, int) else axes)}
                theirs = tuple(reference_nodes(segment, now.kind)[-1:])
                yield Diagnosis(
                    "axis",
                    problem,
                    f"Use dim={shown[1]}.",
                    does[0],
                    does[1],
                    (node,),
                    theirs,
                    edit,
                    alike=now.op + shown[1],
                )


def propose_per_sample(segment: Segment) -> Iterator[Diagnosis]:
    """x.mean() for x.mean(1, keepdim=True): it broadcasts, so nothing raises."""
    for node in port_nodes(segment, "reduce"):
        now = segment.now(node)
        source, reduce = now.inputs[0], _OVER_AXES.get(now.op)
        if now.shape or now.arguments.get("dim") or reduce is None or not node.origin.in_model:
            continue
        rank = len(source.shape)
        for axes in (axes for count in range(1, min(rank, 5)) for axes in itertools.combinations(range(rank), count)):
            shown = str(axes[0] if len(axes) == 1 else axes)
            does = (f"takes {now.op} over the whole of {source.shape}", f"takes it over axis {shown}")
            problem = f"{now.op} runs over every axis in {{layers}}."
            edit = {node: applied(functools.partial(reduce, dim=axes, keepdim=True), node, source)}
            fix, theirs = f"Use dim={shown}, keepdim=True.", tuple(reference_nodes(segment, "reduce")[-1:])
            yield Diagnosis("axis", problem, fix, *does, (node,), theirs, edit, alike=now.op + shown)


def propose_heads(segment: Segment) -> Iterator[Diagnosis]:
    """A reshape alone, where the heads also have to change places with time."""
    if not any(node.op == "bmm" for node in port_nodes(segment, "matmul")):
        return
    for node in port_nodes(segment, "move"):
        now = segment.now(node)
        if (
            now.op != "reshape"
            or node.origin.stock
            or node.origin.call not in ("view", "reshape", "unflatten", "flatten")
        ):
            continue
        source, shape = now.inputs[0], now.shape
        if len(source.shape) < len(shape) == 4:
            edit = applied(functools.partial(_split_heads, shape), node, source)
            problem = "The features are split into heads without a transpose in {layers}."
            fix = "Reshape to (batch, time, heads, width), and then call .transpose(1, 2)."
        elif len(shape) < len(source.shape) == 4:
            edit = applied(functools.partial(_join_heads, shape), node, source)
            problem = "The heads are joined without a transpose in {layers}."
            fix = "Call .transpose(1, 2) before the reshape."
        else:
            continue
        does = (f"reshapes {source.shape} to {shape}", "also lets the heads and time change places")
        theirs = tuple(reference_nodes(segment, "softmax")[:1])
        yield Diagnosis("layout", problem, fix, *does, (node,), theirs, {node: edit}, alike=fix, line="call")


def explain_head_count(difference: Difference) -> Diagnosis | None:
    parts = (difference.ours, difference.theirs)
    if not all(part.having("matmul") and part.having("softmax") for part in parts):
        return None
    ours, theirs = (part.having("softmax")[0] for part in parts)
    if ours.size == theirs.size or ours.shape[-2:] != theirs.shape[-2:]:
        return None
    # The axes before the last two are the samples and the heads, in any grouping.
    samples = max((node.shape[0] for node in parts[1].side.graph.leaves("input") if node.shape), default=1)
    used, wanted = (math.prod(node.shape[:-2]) / samples for node in (ours, theirs))
    if used.is_integer() and wanted.is_integer():
        fix = f"Use {wanted:g} head{'s' * (wanted > 1)}, not {used:g}."
    else:
        fix = f"Use {wanted / used:g} times as many heads."
    does = [f"makes attention weights of shape {node.shape}" for node in (ours, theirs)]
    splits = [node for node in parts[0].dynamic if node.op == "reshape" and node not in parts[0].side.graph.masks]
    problem = "The features are split into other heads in {layers}."
    return Diagnosis("layout", problem, fix, does[0], does[1], (*splits[:1], ours), alike=HEAD_COUNT)


def _split_heads(shape: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    return x.reshape(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)


def _join_heads(shape: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    return x.transpose(1, 2).reshape(shape)


def propose_order(segment: Segment) -> Iterator[Diagnosis]:
    for node in port_nodes(segment, "move"):
        now = segment.now(node)
        parts = now.arguments["tensors"] if now.op in ("cat", "stack") else []
        if 1 < len(parts) <= 4 and not node.origin.stock and node not in segment.alignment.port.graph.static:
            for order in itertools.islice(itertools.permutations(range(len(parts))), 1, None):
                names = ["abcd"[position] for position in order]
                does = [f"joins ({', '.join(each)})" for each in (sorted(names), names)]
                fix = (
                    f"For torch.{now.op}(({', '.join(sorted(names))}), ...) write "
                    f"torch.{now.op}(({', '.join(names)}), ...)."
                )
                theirs = tuple(other for other in segment.reference if other.op == now.op)[-1:]
                edit = {node: now.changed(tensors=[parts[position] for position in order])}
                problem = "Tensors are joined in another order than the reference's in {layers}."
                yield Diagnosis("wiring", problem, fix, does[0], does[1], (node,), theirs, edit, line="call")
