"""Warps, CTC, focal losses, soft labels and frames in the batch: right spellings pass, and wrong ones are named."""

import types

import keras
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch import nn

import portproof

LABELS, LENGTHS = [[1, 2, 1], [2, 0, 0], [1, 3, 0], [3, 3, 0]], [3, 1, 2, 2]
CLASSES = [0, 3, 1, 2]
ROWS = [[0.0, 0, 0, 0], [0, 1, 0, 1], [0, 0, 0.9, 0], [1, 0, 0, 0]]


def side(**functions):
    module = types.ModuleType("side")
    vars(module).update(functions)
    return module


def compare(theirs, ours, name="losses"):
    """Both are functions of a dense layer's result, of shape (4, 6, 4)."""
    reference = side(
        build=lambda: keras.Sequential([keras.Input((6, 5)), keras.layers.Dense(4)]),
        **{name: lambda model, x: theirs(model(x))},
    )
    port = side(build=lambda: nn.Linear(5, 4), **{name: lambda model, x: ours(model(x))})
    return portproof.compare(reference, port, {"x": (4, 6, 5)}, checks="architecture,weights,forward,losses,gradients")


def tf_ctc(y):
    return tf.nn.ctc_loss(LABELS, y, LENGTHS, [6] * 4, logits_time_major=False)


def ctc(y, **settings):
    return F.ctc_loss(y.log_softmax(2).transpose(0, 1), torch.tensor(LABELS), [6] * 4, LENGTHS, **settings)


def tf_focal(y):
    return tf.reduce_mean(
        keras.losses.categorical_focal_crossentropy(tf.one_hot(CLASSES, 4), y[:, 0], 1.0, 3.0, True, 0.1)
    )


def smoothed():
    return F.one_hot(torch.tensor(CLASSES), 4) * 0.9 + 0.025


def focal_by_sample(y):
    each = F.cross_entropy(y[:, 0], torch.tensor(CLASSES), reduction="none", label_smoothing=0.1)
    return ((1 - torch.exp(-each)) ** 3 * each).mean()


def tf_soft(y):
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(tf.constant(ROWS), y[:, 0]))


def soft_as_tensorflow(y):
    labels, total = torch.tensor(ROWS), y[:, 0].logsumexp(-1)
    return (F.cross_entropy(y[:, 0], labels, reduction="none") + (1 - labels.sum(-1)) * (total - total.detach())).mean()


def tf_shifted(y):
    return keras.ops.image.affine_transform(
        y[..., None], tf.constant([[1, 0, 0.75, 0, 1, -1.5, 0, 0]] * 4), fill_mode="nearest"
    )[..., 0]


def shifted(y, **settings):
    rows, columns = torch.meshgrid(torch.arange(6.0) - 1.5, torch.arange(4.0) + 0.75, indexing="ij")
    grid = torch.stack([columns / 1.5 - 1, rows / 2.5 - 1], -1).expand(4, -1, -1, -1)
    return F.grid_sample(y[:, None], grid, **settings)[:, 0]


def tf_frames(y):
    return tf.cumsum(tf.nn.softmax(y), 1)


def each_frame(y):
    return torch.cat(y.unbind(1)).softmax(1)


# The reference, the function's name, right ports, and wrong ones with their causes and some words of the finding.
KINDS = {
    "CTC": (
        lambda y: tf.reduce_mean(tf_ctc(y)),
        "losses",
        [lambda y: ctc(y, reduction="sum") / 4, lambda y: ctc(y, reduction="none").mean()],
        [
            (ctc, "loss-scale", "length of its labels"),
            (lambda y: (ctc(y, reduction="none") / torch.tensor(LENGTHS)).mean(), "loss-scale", "by its length"),
        ],
    ),
    "CTC by length": (
        lambda y: tf.reduce_mean(tf_ctc(y) / tf.constant(LENGTHS, tf.float32)),
        "losses",
        [ctc],
        [(lambda y: ctc(y, reduction="none").mean(), "loss-scale", "by its length")],
    ),
    "focal": (
        tf_focal,
        "losses",
        [lambda y: -(smoothed() * (1 - y[:, 0].softmax(1)) ** 3 * y[:, 0].log_softmax(1)).sum(1).mean()],
        [
            (focal_by_sample, "loss-formula", "one p for each sample"),
            (lambda y: F.cross_entropy(y[:, 0], smoothed()), "loss-formula", "no focal weight"),
        ],
    ),
    "labels that don't sum to one": (
        tf_soft,
        "losses",
        [soft_as_tensorflow],
        [(lambda y: F.cross_entropy(y[:, 0], torch.tensor(ROWS)), "gradient", "sum to one")],
    ),
    "warp": (
        tf_shifted,
        "forward",
        [lambda y: shifted(y, padding_mode="border", align_corners=True)],
        [
            (lambda y: shifted(y, align_corners=True), "padding", 'padding_mode="border"'),
            (lambda y: shifted(y, padding_mode="border", align_corners=False), "resize", "align_corners=True"),
        ],
    ),
    "frames in the batch": (
        tf_frames,
        "forward",
        [
            lambda y: each_frame(y).view(6, 4, 4).transpose(0, 1).cumsum(1),
            lambda y: y.flatten(0, 1).softmax(1).unflatten(0, (4, 6)).cumsum(1),
        ],
        [(lambda y: each_frame(y).view(4, 6, 4).cumsum(1), "layout", "folded into the batch")],
    ),
}


@pytest.mark.parametrize(("kind", "port"), [(kind, port) for kind in KINDS for port in KINDS[kind][2]])
def test_a_right_spelling_passes(kind, port):
    report = compare(KINDS[kind][0], port, KINDS[kind][1])
    assert report.verdict == "pass", str(report)


@pytest.mark.parametrize(("kind", "port", "cause", "words"), [(k, *wrong) for k in KINDS for wrong in KINDS[k][3]])
def test_a_wrong_one_is_named(kind, port, cause, words):
    report = compare(KINDS[kind][0], port, KINDS[kind][1])
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert [finding.cause for finding in errors] == [cause], str(report)
    assert words in " ".join((errors[0].message, errors[0].fix, errors[0].port_does)), str(report)
