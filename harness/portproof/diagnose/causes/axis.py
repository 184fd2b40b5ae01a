"""axis: a softmax or a reduction runs over other axes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.diagnose.grafting import Difference
from portproof.ir.code import spelling
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

_OVER_AXES: dict[str, Callable[..., torch.Tensor]] = {
    "mean": torch.mean, "sum": torch.sum, "max": torch.amax, "min": torch.amin,
}  # fmt: skip


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for node in port_nodes(segment, "softmax", "reduce"):
        now = segment.now(node)
        given, shape = now.arguments.get("dim"), now.inputs[0].shape
        if given is None or given == [] or not 1 < len(shape) < 6:
            continue
        ours = sorted(axis % len(shape) for axis in ([given] if isinstance(given, int) else given))
        counts = [1] if isinstance(given, int) else range(1, len(shape))
        for axes in (list(axes) for count in counts for axes in itertools.combinations(range(len(shape)), count)):
            if axes != ours and all(shape[axis] > 1 for axis in axes):
                used, wanted = (str(each[0] if len(each) == 1 else tuple(each)) for each in (ours, axes))
                yield Diagnosis(
                    "axis",
                    f"{spelling(now)} runs over the wrong axis in {{layers}}.",
                    f"Use dim={wanted}.",
                    f"takes {spelling(now)} over axis {used} of the port's {shape}",
                    f"takes it over axis {wanted}",
                    (node,),
                    tuple(reference_nodes(segment, now.kind)[-1:]),
                    {node: now.changed(dim=axes[0] if isinstance(given, int) else axes)},
                    confirmed=True,
                    group=now.op + wanted,
                    ways=ways.setting(node, dim=wanted),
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
            name = f"a{now.op}" if now.op in ("max", "min") else now.op
            own = ways.replaced(node, f"{{}}.{name}({shown}, keepdim=True)")
            yield Diagnosis("axis", problem, fix, *does, (node,), theirs, edit, True, group=now.op + shown, ways=own)


def explain(difference: Difference) -> Diagnosis | None:
    ours, theirs = (part.having("pool", "reduce", "softmax") for part in (difference.ours, difference.theirs))
    ops = [{node.op.replace("amax", "max").replace("_safe", "") for node in nodes} for nodes in (ours, theirs)]
    if not ours or ops[0] != ops[1] or difference.ours.having("pool"):
        return None
    problem = f"{spelling(ours[0])} runs over other axes than the reference's in {{layers}}."
    return Diagnosis("axis", problem, blamed=tuple(ours))
