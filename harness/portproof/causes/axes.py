"""The axis that an operation works along, and the order in which tensors are joined."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from portproof.align.alignment import Diagnosis
from portproof.align.segment import Segment
from portproof.causes.code import spelling
from portproof.causes.editing import port_nodes, reference_nodes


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


def propose_order(segment: Segment) -> Iterator[Diagnosis]:
    for node in port_nodes(segment, "move"):
        now = segment.now(node)
        parts = now.arguments["tensors"] if now.op in ("cat", "stack") else []
        if 1 < len(parts) <= 4 and node not in segment.alignment.port.graph.static:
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
