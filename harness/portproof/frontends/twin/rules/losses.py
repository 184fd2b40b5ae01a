"""The losses that TensorFlow has as single operations."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F

from portproof.frontends.twin.call import Call, Unsupported, unrecorded
from portproof.frontends.twin.registry import rule
from portproof.observe.record.marks import primitive


@rule("L2Loss")
def half_sum_of_squares(call: Call) -> torch.Tensor:
    return call.tensor().square().sum() / 2


@primitive
def unnormalised_labels(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Zero, with what TensorFlow adds to a cross-entropy's gradient: it passes back softmax minus labels, which is the
    derivative only if the labels sum to one."""
    total = logits.logsumexp(-1)
    return (1 - labels.detach().sum(-1)) * (total - total.detach())


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(call: Call) -> list[torch.Tensor | None]:
    logits, labels = call.tensors()
    loss = -(labels * F.log_softmax(logits, -1)).sum(-1)
    with unrecorded():
        is_derivative = bool(((labels.sum(-1) - 1).abs() < 1e-5).all())
    loss = loss if is_derivative else loss + unnormalised_labels(logits, labels)
    return [loss, F.softmax(logits, -1) - labels if call.uses(1) else None]


@rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(call: Call) -> list[torch.Tensor | None]:
    logits, labels = call.tensor(0), call.tensor(1).long()
    loss = -F.log_softmax(logits, -1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    return [loss, F.softmax(logits, -1) - F.one_hot(labels, logits.shape[-1]) if call.uses(1) else None]


@rule("DenseCTCLoss")
def dense_ctc(call: Call) -> list[torch.Tensor]:
    """tf.nn.ctc_loss on padded labels is a loop, which the worker marks as this one operation."""
    logits, labels, lengths, frames = call.tensors()
    with unrecorded():
        rows = [row[:length] for row, length in zip(labels.tolist(), lengths.tolist(), strict=True)]
        _require_alignments(call, rows, frames.tolist(), blank=0)
    return [F.ctc_loss(logits.log_softmax(-1), labels.long(), frames.long(), lengths.long(), 0, "none")]


@rule("CTCLoss")
def sparse_ctc(call: Call) -> list[torch.Tensor | None]:
    logits, positions, labels, frames = call.tensors()
    if call["preprocess_collapse_repeated"] or not call["ctc_merge_repeated"] or call.uses(1):
        raise Unsupported(call.operation, "PyTorch's CTC treats repeated labels in one way only")
    blank, lengths = logits.shape[-1] - 1, positions[:, 0].bincount(minlength=logits.shape[1])
    with unrecorded():
        _require_alignments(call, [row.tolist() for row in labels.split(lengths.tolist())], frames.tolist(), blank)
    return [F.ctc_loss(logits.log_softmax(-1), labels.long(), frames.long(), lengths, blank, "none"), None]


def _require_alignments(call: Call, rows: list[list[int]], frames: list[int], blank: int) -> None:
    """For such labels each implementation has its own answer."""
    for row, count in zip(rows, frames, strict=True):
        if blank in row or len(row) + sum(a == b for a, b in itertools.pairwise(row)) > count:
            raise Unsupported(call.operation, "a label is the blank, or the labels are too long for their frames")
