"""loss-logits: a loss takes logits on one side, and probabilities on the other."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, first_of_loss, outside_model
from portproof.diagnose.grafting import Difference
from portproof.diagnose.ways import Ways
from portproof.ir.code import spelling
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.elements import behind_views
from portproof.mapping.segment import Segment
from portproof.source import reading
from portproof.source.edits import Replace

_TAKES_LOGITS = ("_log_softmax", "binary_cross_entropy_with_logits", "log_sigmoid_forward")


_SQUASHES = ("_softmax", "sigmoid", "_log_softmax")


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for node in outside_model(segment):
        now = segment.now(node)
        call = node.origin.call
        if now.op in _TAKES_LOGITS and (squash := behind_views(now.inputs[0])).op in _SQUASHES:
            problem = f"{call} expects logits, and is given the result of {spelling(squash)}."
            does = (f"applies {spelling(squash)}, and the loss then applies it again", "applies it once")
            patches = _bypassing(now, squash, node)
            yield Diagnosis(
                "loss-logits",
                problem,
                f"Pass the logits to {call}.",
                *does,
                (node, squash),
                first_of_loss(segment),
                patches,
                True,
                ways=_without(squash, node),
            )
        elif now.op in ("nll_loss_forward", "nll_loss2d_forward", "_ctc_loss") or (
            call == "kl_div" and now.op == "mul" and len(now.inputs) == 2
        ):
            scores = now.inputs[0 if now.kind == "loss" else -1]
            axis = 2 if now.op == "_ctc_loss" else 1
            options: list[tuple[str, str, Callable[..., torch.Tensor]]] = [
                ("logits", f".log_softmax({axis})", functools.partial(torch.log_softmax, dim=axis)),
                ("probabilities", ".log()", torch.log),
            ]
            for given, code, function in options:
                problem = f"{call} expects log-probabilities, and is given {given}."
                own = ways.inserted(None, node, "{}" + code, "")
                patches = {node: now.rewired({scores: applied(function, scores, scores)})}
                does = ("takes no logarithm", "takes the logarithm of the probabilities")
                yield Diagnosis(
                    "loss-logits",
                    problem,
                    f"Call {code} on them first.",
                    *does,
                    (node, *[scores] * (not scores.origin.in_model and scores.index >= 0)),
                    first_of_loss(segment),
                    patches,
                    True,
                    ways=own,
                )


def _bypassing(reader: Node, skipped: Node, owner: Node) -> dict[Node, Node]:
    """`reader`, fed through the same moves but without `skipped`. Other readers of those moves keep it."""

    def copy(node: Node) -> Node:
        return skipped.inputs[0] if node is skipped else node.rewired({node.inputs[0]: copy(node.inputs[0])})

    return {owner: copy(reader)}


def _without(squash: Node, loss: Node) -> Ways:
    """The model may be right to squash, if that is what the reference's returns. Then the loss takes the logarithm."""
    own = {} if squash.origin.in_model else ways.removed([squash])
    for at in (place for place in squash.origin.places[1:2] if reading.called(reading.syntax(place)) == "forward"):
        file = reading.read(at.file)
        given = [file.code(each) for each in reading.syntax(at).args]
        own = {"from the model": [Replace(at, f"{given[0]}({', '.join(given[1:])})", True)], **own} if given else own
    inverse = {"_softmax": "{}.log()", "sigmoid": "{}.logit()"}.get(squash.op)
    return {**own, **(ways.first(ways.inserted(None, loss, inverse, "")) if inverse else {})}


def explain(difference: Difference) -> Diagnosis | None:
    parts = (difference.ours, difference.theirs)
    squashes = [Counter(node.op for node in part.having(*_SQUASHES, "log")) for part in parts]
    if squashes[0] == squashes[1] or any(len(part.steps) != n.total() for part, n in zip(parts, squashes, strict=True)):
        return None
    return Diagnosis("loss-logits", "The loss takes logits on one side and probabilities on the other.", line="call")
