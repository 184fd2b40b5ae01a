"""Weights on one side only that are no layer of their own: a norm's scale and shift, and a bias added later."""

import functools
from types import ModuleType

import keras
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from forward.forward_kit import MODEL, Net, compare, errors, only_error, stack
from keras import layers
from torch import nn

SHAPE = (2, 6, 6, 3)


class ByHand(layers.Layer):
    def __init__(self, folded):
        super().__init__()
        self.folded = folded
        self.gain = self.add_weight((4,), "ones")
        self.offset = self.add_weight((4,), "zeros")

    def call(self, x):
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        if self.folded:
            return tf.nn.batch_normalization(x, mean, variance, self.offset, self.gain, 1e-5)
        return self.gain * ((x - mean) * tf.math.rsqrt(variance + 1e-5)) + self.offset


NORMS = {
    "stepwise": lambda: ByHand(False),
    "folded": lambda: ByHand(True),
    "plain": lambda: layers.GroupNormalization(4, epsilon=1e-5, center=False, scale=False),
}


@functools.cache
def reference(norm):
    return stack(SHAPE, layers.Conv2D(4, 3, use_bias=False), NORMS[norm](), layers.ReLU(), layers.Conv2D(2, 1))


def port(norm):
    first = nn.Conv2d(3, 4, 3, bias=False)
    return Net(lambda m, x: m.last(m.norm(m.first(x)).relu()), first=first, norm=norm, last=nn.Conv2d(4, 2, 1))


def by_hand(x):
    return (x - x.mean((2, 3), keepdim=True)) / (x.var((2, 3), keepdim=True, correction=0) + 1e-5).sqrt()


@pytest.mark.parametrize("theirs", ["stepwise", "folded"])
@pytest.mark.parametrize(
    ("ours", "advice"),
    [
        (lambda: nn.InstanceNorm2d(4), "Use affine=True."),
        (lambda: F.instance_norm, "nn.Module"),
        (lambda: by_hand, "Add the learnt scale and learnt shift."),
    ],
    ids=["module", "function", "by-hand"],
)
def test_a_norm_without_its_weights_is_no_missing_layer(theirs, ours, advice):
    finding = only_error(compare(reference(theirs), port(ours()), SHAPE), "bias")
    assert advice in finding.fix
    assert "no learnt scale or learnt shift" in finding.message


def test_a_norm_with_weights_too_many_is_no_extra_layer():
    finding = only_error(compare(reference("plain"), port(nn.InstanceNorm2d(4, affine=True)), SHAPE), "bias")
    assert (finding.fix, finding.port) == ("Use affine=False.", ("norm",))


def test_a_second_norm_is_still_an_extra_layer():
    twice = nn.Sequential(nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4))
    only_error(compare(reference("stepwise"), port(twice), SHAPE), "extra-layer")


def test_a_bias_after_a_second_product():
    x, links = keras.Input((5, 3)), keras.Input((5, 5))
    graph = keras.Model([x, links], links @ layers.Dense(4, use_bias=False)(x))
    biased = Net(lambda m, x, links: links @ m.dense(x) + m.bias, dense=nn.Linear(3, 4, False), bias=torch.zeros(4))
    finding = only_error(compare(graph, biased, [torch.randn(2, 5, 3), torch.randn(2, 5, 5)]), "bias")
    assert finding.fix == "Remove the bias."


def test_two_faults_in_a_row_give_no_finding_about_the_layout():
    square = (2, 5, 5, 3)
    blocks = [each for _ in range(2) for each in (layers.Conv2D(4, 1), ByHand(False), layers.ReLU())]
    ours = [each for width in (3, 4) for each in (nn.Conv2d(width, 4, 1), nn.InstanceNorm2d(4), nn.ReLU())]
    last = nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect")
    report = compare(stack(square, *blocks, layers.Conv2D(2, 3, padding="same")), nn.Sequential(*ours, last), square)
    assert sorted(finding.cause for finding in errors(report)) == ["bias", "padding"], str(report)


@pytest.mark.parametrize("is_repeat", [True, False])
def test_a_fault_is_told_once_where_the_port_runs_its_layers_again(is_repeat):
    def theirs(model, x):
        y = model(x)
        return {"total": tf.reduce_mean(tf.abs(tf.tanh(y) - y))}

    def ours(model, x):
        return {"total": (model(x).tanh() - model(x if is_repeat else x.flip(0))).abs().mean()}

    sides = [ModuleType("reference"), ModuleType("port")]
    vars(sides[0]).update(build=lambda: reference("stepwise"), losses=theirs)
    vars(sides[1]).update(build=lambda: port(nn.InstanceNorm2d(4)), losses=ours)
    report = compare(*sides, SHAPE, checks=MODEL + ",losses")
    causes = [finding.cause for finding in errors(report)]
    assert causes[:1] == ["bias"], str(report)
    assert len(causes) == (1 if is_repeat else 2), causes


def test_a_bias_just_after_a_norm_without_weights_is_told_too():
    unbiased = stack(SHAPE, layers.Conv2D(4, 3), ByHand(False), layers.Conv2D(2, 1, use_bias=False))
    wrong = nn.Sequential(nn.Conv2d(3, 4, 3), nn.InstanceNorm2d(4), nn.Conv2d(4, 2, 1))
    assert sorted(each.fix for each in errors(compare(unbiased, wrong, SHAPE))) == [
        "Use affine=True.",
        "Use bias=False.",
    ]
