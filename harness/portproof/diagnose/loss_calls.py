"""How a loss function is called: on logits or probabilities, with which arguments, in which shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.ir.code import number, spelling
from portproof.ir.node import Node
from portproof.ir.vocabulary import number_in
from portproof.mapping.cells import behind_moves
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

_TAKES_LOGITS = ("_log_softmax", "binary_cross_entropy_with_logits", "log_sigmoid_forward")
_SQUASHES = ("_softmax", "sigmoid", "_log_softmax")


def _outside_model(segment: Segment) -> list[Node]:
    return [node for node in port_nodes(segment) if not node.origin.in_model and node.index >= 0]


def _theirs(segment: Segment) -> tuple[Node, ...]:
    return tuple(reference_nodes(segment, "softmax", "loss", "elementwise", "reduce")[:1])


def propose_logits(segment: Segment) -> Iterator[Diagnosis]:
    for node in _outside_model(segment):
        now = segment.now(node)
        call = node.origin.call
        if now.op in _TAKES_LOGITS and (squash := behind_moves(now.inputs[0])).op in _SQUASHES:
            problem = f"{call} expects logits, and is given the result of {spelling(squash)}."
            does = (f"applies {spelling(squash)}, and the loss then applies it again", "applies it once")
            patches = _bypassing(now, squash, node)
            yield Diagnosis(
                "loss-logits", problem, f"Pass the logits to {call}.", *does, (node, squash), _theirs(segment), patches
            )
        elif now.op in ("nll_loss_forward", "nll_loss2d_forward") or (
            call == "kl_div" and now.op == "mul" and len(now.inputs) == 2
        ):
            scores = now.inputs[0 if now.kind == "loss" else -1]
            options = {"F.log_softmax(x, 1)": lambda x: x.log_softmax(1), "torch.log(x)": torch.log}
            for code, function in options.items():
                problem = (
                    f"{call} expects log-probabilities, and is given {'logits' if 'soft' in code else 'probabilities'}."
                )
                patches = {node: now.rewired({scores: applied(function, scores, scores)})}
                does = ("takes no logarithm", "takes the logarithm of the probabilities")
                yield Diagnosis("loss-logits", problem, f"Pass {code}.", *does, (node,), _theirs(segment), patches)


def _bypassing(reader: Node, skipped: Node, owner: Node) -> dict[Node, Node]:
    """`reader`, fed through the same moves but without `skipped`. Other readers of those moves keep it."""

    def copy(node: Node) -> Node:
        return skipped.inputs[0] if node is skipped else node.rewired({node.inputs[0]: copy(node.inputs[0])})

    return {owner: copy(reader)}


def propose_broadcast(segment: Segment) -> Iterator[Diagnosis]:
    for node in _outside_model(segment):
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
            fix = "Give both one shape, as with prediction.view_as(target)."
            yield Diagnosis("loss-broadcast", problem, fix, *does, (node,), _theirs(segment), patches)


def propose_arguments(segment: Segment) -> Iterator[Diagnosis]:
    calls: dict[int, list[Node]] = {}
    for node in _outside_model(segment):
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
            problem, fix = f"The arguments of {call} are swapped.", f"Call {call}(prediction, target)."
            yield Diagnosis("loss-arguments", problem, fix, *does, (nodes[0],), _theirs(segment), patches, line="call")
        yield from _thresholds(segment, nodes[-1])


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
        yield Diagnosis(cause, problem, fix, *does, (node,), _theirs(segment), patches)
