"""loss-scale: a term is weighted differently, summed for averaged, or divided by another count."""

from __future__ import annotations

import ast

import torch

from portproof.diagnose import ways
from portproof.diagnose.constants import constant_words, constants, formula
from portproof.diagnose.grafting import Difference, Part
from portproof.diagnose.ways import Ways
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.source import reading
from portproof.source.edits import Replace

_SUM = 2  # ATen's code for reduction="sum"
_MEAN = 1


def worded(difference: Difference, factor: torch.Tensor, offset: torch.Tensor) -> Diagnosis:
    """For a term that is the reference's once it is scaled. A factor that depends on the batch is never printed."""
    ours, theirs = difference.ours, difference.theirs
    reductions = [node for node in reversed([*ours.inputs, *ours.steps]) if node.kind in ("reduce", "loss")]
    blamed, ratio = (*constants(ours), *reductions), 1 / float(factor.flatten()[0])
    if (found := _other_divisor(difference)) is not None:
        return found
    for node in reductions:
        shape, size = node.inputs[0].shape, node.inputs[0].size
        whole, sums = size // max(node.size, 1), node.op == "sum" or node.arguments.get("reduction") == _SUM
        for count in sorted({whole, *shape, size // max(shape[0], 1) if shape else 1} - {0, 1}, reverse=True):
            if abs((ratio / count if sums else ratio * count) - 1) < 1e-4:
                does = [f"sums over {count:,} elements", f"averages over {count:,} elements"][:: 1 if ratio > 1 else -1]
                problem, name = f"The loss {does[0]} where the reference {does[1]}.", "mean" if ratio > 1 else "sum"
                scaling = f"{'divide' if ratio > 1 else 'multiply'} by {count}"
                fix = f"Take their {name} instead, which at this size is to {scaling}."
                own = _reduced(node, name) if count == whole else {}
                return Diagnosis(
                    "loss-scale",
                    problem,
                    fix,
                    does[0],
                    does[1],
                    (node, *constants(ours)),
                    confirmed=count == whole,
                    ways=own,
                )
    weighted = formula(factor, offset, "the term")
    problem = f"A loss term is weighted differently: the reference has {weighted}."
    words = problem, f"Use {weighted}.", constant_words(ours), constant_words(theirs)
    own = _in_the_sum(difference, formula(factor, offset, "$it"))
    is_constant = not _divides_by_data(ours)
    return Diagnosis("loss-scale", *words, blamed, confirmed=is_constant, line="call", ways=own)


def _in_the_sum(difference: Difference, code: str) -> Ways:
    """A term that is reported too is weighted where it is added."""
    site, found = difference.site, {}
    for reader in difference.ours.side.graph.consumers.get(site.node, ()):
        at = ways.call_of(reader)
        if at and reader.op == "add" and isinstance(total := reading.syntax(at), ast.BinOp):
            operand = total.left if reader.arguments["self"] is site.node else total.right
            found["in the sum"] = [Replace(reading.read(at.file).place(operand), code)]
    return found


def explain(difference: Difference) -> Diagnosis | None:
    """No one factor fits where each sample has a divisor of its own."""
    others = [
        {node.op for node in part.steps if node.kind != "reduce"} - {"div", "mul"}
        for part in (difference.ours, difference.theirs)
    ]
    return _other_divisor(difference) if difference.in_loss and others[0] == others[1] else None


def _other_divisor(difference: Difference) -> Diagnosis | None:
    ours, counted = difference.ours, [_divides_by_data(part) for part in (difference.ours, difference.theirs)]
    if counted[0] == counted[1]:
        return None
    does = [f"divides by {'a count that depends on the data' if each else 'a size or a constant'}" for each in counted]
    problem = f"The loss {does[0]}, where the reference {does[1]}."
    blamed = tuple(reversed(ours.having("reduce", "loss", "div")))
    return Diagnosis("loss-scale", problem, "", does[0], does[1], blamed, line="call")


def _reduced(node: Node, name: str) -> Ways:
    at = ways.settings_of(node)
    if at and reading.called(reading.syntax(at)) in ("sum", "mean"):
        return {"reduced": [Replace(at, f"$receiver.{name}($args)")]}
    return ways.setting(node, reduction=f'"{name}"')


def _divides_by_data(part: Part) -> bool:
    """As by the number of positions that count, or by the sum of the classes' weights."""
    static = part.side.graph.static
    for node in (*part.inputs, *part.dynamic):
        divisor = (
            node.arguments.get("other") if node.op == "div" else node.inputs[0] if node.op == "reciprocal" else None
        )
        if (
            isinstance(divisor, Node)
            and divisor not in static
            and (divisor.size == 1 or divisor in part.side.graph.masks)
        ):
            return True
        is_selective = node.arguments.get("weight") is not None or node.arguments.get("ignore_index", -1) >= 0
        if node.op.startswith("nll_loss") and node.arguments.get("reduction") == _MEAN and is_selective:
            return True
    return False
