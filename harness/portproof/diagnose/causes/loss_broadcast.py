"""loss-broadcast: a column meets a row, so every sample is compared with every other."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, first_of_loss, outside_model
from portproof.diagnose.ways import Ways
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.source import reading
from portproof.source.edits import Replace


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for node in outside_model(segment):
        now = segment.now(node)
        operands = [item for item in now.inputs if item.is_float and item.kind != "constant"][:2]
        if now.kind not in ("loss", "elementwise") or len(operands) < 2:
            continue
        first, second = (item.inputs[0] if item.op == "expand" else item for item in operands)
        spread = torch.broadcast_shapes(*(item.shape for item in operands))
        if first.size == second.size < spread.numel():
            reshaped = applied(lambda x, shape=first.shape: x.reshape(shape), first, second)
            patches = {node: now.rewired({operands[0]: first, operands[1]: reshaped})}
            problem = f"Shapes {first.shape} and {second.shape} broadcast to {tuple(spread)} in {{layers}}."
            does = ("compares every sample with every other", "compares each sample with its own target")
            fix = "Give both one shape: squeeze the column's last axis."
            yield Diagnosis(
                "loss-broadcast",
                problem,
                fix,
                *does,
                (node,),
                first_of_loss(segment),
                patches,
                True,
                ways=_squeezed(node),
            )


def _squeezed(node: Node) -> Ways:
    at = ways.call_of(node)
    call = reading.syntax(at)
    operands = [call.left, call.right] if isinstance(call, ast.BinOp) else getattr(call, "args", [])[:2]
    places = [reading.read(at.file).place(operand) for operand in operands if at]
    return {f"operand {number}": [Replace(place, "$it.squeeze(-1)")] for number, place in enumerate(places)}
