"""non-finite: NaN or infinity in the port, where the reference's result is finite."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.diagnose.grafting import Difference
from portproof.ir.code import spelling
from portproof.ir.node import Node
from portproof.ir.replay import ReplayError
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment


def propose(segment: Segment) -> Iterator[Diagnosis]:
    """TensorFlow 1's maximum(constant, NaN) is the constant, which the author's code may rely on."""
    guards = [node for node in reference_nodes(segment, "elementwise") if node.op in ("fmax", "fmin")]
    for node in port_nodes(segment, "elementwise") if guards else ():
        now = segment.now(node)
        for guard in guards if now.op in ("maximum", "minimum", "clamp", "clamp_min", "clamp_max") else ():
            source = next(item for item in now.inputs if item.kind != "constant")
            edit = applied(getattr(torch, guard.op), node, source, guard.arguments["other"])
            problem = f"{spelling(now)} passes a NaN on in {{layers}}, where the reference stays finite."
            fix = f"Use torch.{guard.op}, which ignores a NaN as TensorFlow 1's tf.{guard.origin.call.lower()} does."
            does = ("gives NaN for NaN", "gives the bound for NaN")
            bound = number_in(guard.arguments["other"])
            own = ways.replaced(node, f"torch.{guard.op}({{}}, torch.tensor({bound}))") if bound is not None else {}
            if _has_nan(segment, source):
                yield Diagnosis(
                    "non-finite", problem, fix, *does, (node,), (guard,), {node: edit}, True, line="call", ways=own
                )


def _has_nan(segment: Segment, node: Node) -> bool:
    try:
        return bool(segment.value(node).isnan().any())
    except ReplayError:
        return False


def explain(difference: Difference) -> Diagnosis | None:
    segment = difference.segment
    try:
        if bool(segment.value(segment.end).isfinite().all()) or not bool(segment.value(segment.goal).isfinite().all()):
            return None
        broken = [
            node for node in segment.port if node.side == "port" and not bool(segment.value(node).isfinite().all())
        ]
        first = next((node for node in broken if bool(segment.value(node).isnan().any())), broken[0])
    except ReplayError:
        return None
    what = "NaN" if bool(segment.value(first).isnan().any()) else "infinity"
    problem = f"{spelling(first)} gives {what} in {{layers}}, where the reference stays finite."
    return Diagnosis("non-finite", problem, blamed=(first, *broken[:1]), confirmed=True, line="call", group=first.op)
