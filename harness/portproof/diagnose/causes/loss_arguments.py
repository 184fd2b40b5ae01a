"""loss-arguments: a loss function is called with its arguments swapped, or with other settings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, first_of_loss, outside_model
from portproof.diagnose.grafting import Difference, as_the_reference
from portproof.diagnose.ways import Ways
from portproof.ir.code import number, spelling
from portproof.ir.node import Node
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.source import reading
from portproof.source.edits import SetArgument


def propose(segment: Segment) -> Iterator[Diagnosis]:
    calls: dict[int, list[Node]] = {}
    for node in outside_model(segment):
        if any(word in node.origin.call for word in ("loss", "entropy", "kl_div")):
            calls.setdefault(node.origin.number, []).append(node)
    for nodes in calls.values():
        call = nodes[0].origin.call
        read = dict.fromkeys(item for node in nodes for item in segment.now(node).inputs if item not in nodes)
        given = [item for item in read if item.is_float and item.kind != "constant"]
        if len(given) == 2 and given[0].shape == given[1].shape:
            swap = {given[0]: given[1], given[1]: given[0]}
            patches = {node: segment.now(node).rewired(swap) for node in nodes}
            does = ("passes (target, prediction), as Keras does", "is (prediction, target) in PyTorch's order")
            problem, fix = f"The arguments of {call} are swapped.", "Pass the prediction first, and the target second."
            own = _swapped(nodes[0])
            theirs = first_of_loss(segment)
            yield Diagnosis(
                "loss-arguments", problem, fix, *does, (nodes[0],), theirs, patches, True, line="call", ways=own
            )
        yield from _thresholds(segment, nodes[-1])


def _swapped(node: Node) -> Ways:
    at = ways.call_of(node)
    operand = ways.first_operand(at) if at else None
    if not (at and operand):
        return {}
    return {"swapped": [SetArgument(at, "input", "$1", 0), SetArgument(at, "target", reading.code(operand), 1)]}


def _thresholds(segment: Segment, node: Node) -> Iterator[Diagnosis]:
    now = segment.now(node)
    if now.op not in ("huber_loss", "smooth_l1_loss"):
        return
    found = {number_in(argument) for other in segment.reference for argument in other.arguments.values()}
    for delta in sorted(value for value in found if value and value > 0):

        def huber(prediction: torch.Tensor, target: torch.Tensor, delta: float = delta) -> torch.Tensor:
            return torch.ops.aten.huber_loss(prediction, target, now.arguments["reduction"], delta)  # type: ignore[no-any-return]

        ours = f"{spelling(now)} with threshold {number(now.arguments.get('delta', now.arguments.get('beta')))}"
        patches = {node: applied(huber, node, now.arguments["self"], now.arguments["target"])}
        problem, fix = (
            "The Huber loss has another threshold or scale.",
            f"Use F.huber_loss(..., delta={number(delta)}).",
        )
        does = (ours, f"Huber loss with delta {number(delta)}")
        cause = "loss-scale" if math.isclose(now.arguments.get("beta", 0), delta, rel_tol=1e-6) else "loss-arguments"
        reduction = ["none", "mean", "sum"][now.arguments["reduction"]]
        settings = f"delta={number(delta)}" + f', reduction="{reduction}"' * (reduction != "mean")
        own = ways.replaced(node, f"F.huber_loss({{}}, $1, {settings})", f"nn.HuberLoss({settings})")
        yield Diagnosis(cause, problem, fix, *does, (node,), first_of_loss(segment), patches, True, ways=own)


def explain(difference: Difference) -> Diagnosis | None:
    calls = {node.origin.call for node in difference.ours.steps}
    if len(calls) != 1 or not ("entropy" in (call := min(calls)) or call == "nll_loss"):
        return None
    if difference.theirs.having("pow", "square", "tanh"):
        return None
    if any(node.origin.call in ("Greater", "NotEqual") for node in difference.theirs.nodes):
        problem = f"The reference's loss leaves out some targets, such as padding, and {call} does not do so alike."
        fix = f"Give {call} the padding's label as ignore_index. {as_the_reference(difference.theirs)}"
        return Diagnosis("mask", problem, fix, ways=ways.setting(difference.ours.steps[-1], ignore_index=0))
    if call == "cross_entropy" and (share := _smoothing(difference.theirs.nodes)):
        problem = f"The reference smooths its labels by {share}, and cross_entropy does not do so alike."
        own = ways.setting(difference.ours.steps[-1], label_smoothing=share)
        return Diagnosis("loss-arguments", problem, f"Use label_smoothing={share}.", ways=own)
    fix = f"Check weight, pos_weight, label_smoothing and ignore_index of {call}. {as_the_reference(difference.theirs)}"
    return Diagnosis("loss-arguments", f"{call} is called with other settings than the reference's loss.", fix)


def _smoothing(nodes: Sequence[Node]) -> str:
    """The s of labels * (1 - s) + s / classes."""
    for node in (node for node in nodes if node.op == "add" and node.shape and node.inputs[0].op == "mul"):
        spread, kept = (number_in(each.arguments["other"]) for each in (node, node.inputs[0]))
        if spread and kept and math.isclose(spread * node.shape[-1], 1 - kept, rel_tol=1e-3):
            return number(round(1 - kept, 6))
    return ""
