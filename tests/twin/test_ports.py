"""Correct ports of references with random integers, sparse lookups, quantisation and CTC pass, and wrong ones don't."""

import types

import keras
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from tensorflow.python.eager import context
from torch import nn

import portproof

CHECKS = "architecture,weights,forward,losses,gradients"


def side(**functions):
    module = types.ModuleType("side")
    vars(module).update(functions)
    return module


def dense():
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(6)])


def compare(their_losses, our_losses):
    reference = side(build=dense, losses=lambda model, x: tf.reduce_mean(their_losses(model, x) ** 2))
    port = side(build=lambda: nn.Linear(6, 6), losses=lambda model, x: our_losses(model, x).square().mean())
    return portproof.compare(reference, port, {"x": (8, 6)}, checks=CHECKS)


LEVELS = [step / 50 for step in range(50)]
RANDOM = {
    "diffusion steps": (
        lambda model, x: model(x * tf.gather(LEVELS, tf.random.uniform([8], 0, 50, tf.int32))[:, None]),
        lambda model, x: model(x * torch.tensor(LEVELS)[torch.randint(50, (8,))][:, None]),
        lambda model, x: model(x * torch.tensor(LEVELS)[torch.randint(1, 50, (8,))][:, None]),
    ),
    "mixup": (
        lambda model, x: model(0.7 * x + 0.3 * tf.gather(x, tf.random.shuffle(tf.range(8)))),
        lambda model, x: model(0.7 * x + 0.3 * x[torch.randperm(8)]),
        lambda model, x: model(0.7 * x + 0.3 * x[torch.randint(8, (8,))]),
    ),
    "a beta from two gammas": (
        lambda model, x: model(x * (first := tf.random.gamma([8, 1], 0.4)) / (first + tf.random.gamma([8, 1], 0.7))),
        lambda model, x: model(x * torch.distributions.Beta(0.4, 0.7).sample((8, 1))),
        lambda model, x: model(x * torch.distributions.Beta(0.4, 0.4).sample((8, 1))),
    ),
    "sampled actions": (
        lambda model, x: tf.gather(model(x), tf.random.categorical(model(x), 3), batch_dims=1),
        lambda model, x: model(x).gather(1, torch.multinomial(model(x).softmax(1), 3, replacement=True)),
        lambda model, x: model(x).gather(1, torch.multinomial((model(x) / 3).softmax(1), 3, replacement=True)),
    ),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_integers_and_gammas_are_shared(name):
    theirs, right, wrong = RANDOM[name]
    report = compare(theirs, right)
    assert report.verdict == "pass", str(report)
    assert compare(theirs, wrong).verdict == "fail"


class Holding(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.kernel = function, self.add_weight(shape=(12, 6))

    def call(self, x):
        return self.function(tf.convert_to_tensor(self.kernel), x)


class Held(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(12, 6))

    def forward(self, x):
        return self.function(self.weight, x)


ON_A_WEIGHT = {
    "sparse lookup": (
        lambda w, x: tf.nn.embedding_lookup_sparse(
            w, tf.sparse.from_dense(tf.cast(x * x + 1, tf.int64) % 11 + 1), None, "mean"
        ),
        lambda w, x: F.embedding_bag((x * x + 1).long() % 11 + 1, w, mode="mean"),
        lambda w, x: F.embedding_bag((x * x + 1).long() % 11 + 1, w, mode="sum"),
    ),
    "an operation with no rule": (
        lambda w, x: x @ tf.math.zeta(3.0, w * w + 1),
        lambda w, x: x @ torch.special.zeta(3.0, w * w + 1),
        lambda w, x: x @ torch.special.zeta(2.0, w * w + 1),
    ),
    "rows picked at random": (
        lambda w, x: x[:, :6] * tf.gather(w, tf.random.uniform([4], 0, 12, tf.int32)),
        lambda w, x: x[:, :6] * F.embedding(torch.randint(12, (4,)), w),
        lambda w, x: x[:, :6] * F.embedding(torch.randint(6, (4,)), w),
    ),
    "spectral norm": (
        lambda w, x: x @ (w / tf.linalg.svd(w, compute_uv=False)[0]),
        lambda w, x: x @ (w / torch.linalg.matrix_norm(w, 2)),
        lambda w, x: x @ (w / torch.linalg.matrix_norm(w)),
    ),
    "fake quantisation": (
        lambda w, x: x @ tf.quantization.fake_quant_with_min_max_args(w, -1, 0.875, 4),
        lambda w, x: x @ torch.fake_quantize_per_tensor_affine(w, 0.125, 0, -8, 7),
        lambda w, x: x @ torch.fake_quantize_per_tensor_affine(w, 0.25, 0, -8, 7),
    ),
}


@pytest.mark.parametrize("name", ON_A_WEIGHT)
def test_a_weight_is_followed_through_the_operation(name):
    theirs, right, wrong = ON_A_WEIGHT[name]
    reports = [portproof.compare(Holding(theirs), Held(ours), (4, 12), checks=CHECKS) for ours in (right, wrong)]
    assert reports[0].verdict == "pass", str(reports[0])
    assert reports[1].verdict != "pass" and "Remove it" not in str(reports[1]), str(reports[1])


def test_ctc_is_traced_any_number_of_times():
    labels = [[1, 2], [2, 2], [1, 0], [2, 1]]
    lengths = [2, 2, 1, 2]

    def theirs(model, x):
        return keras.ops.ctc_loss(labels, tf.reshape(model(x), [4, 4, 3]), lengths, [4] * 4)

    def ours(model, x):
        scores = model(x).reshape(4, 4, 3).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(scores, torch.tensor(labels), [4] * 4, lengths, reduction="none")

    for report in (compare(theirs, ours), compare(theirs, ours)):
        assert report.verdict == "pass", str(report)


def test_a_live_model_is_recorded_on_the_cpu_at_full_precision():
    seen = set()

    def note(model, x):
        with tf.init_scope():
            seen.add((tf.config.experimental.tensor_float_32_execution_enabled(), context.context().device_name))
        return model(x)

    assert compare(note, lambda model, x: model(x)).verdict == "pass"
    assert {(is_coarse, device.rpartition("device:")[2]) for is_coarse, device in seen} == {(False, "CPU:0")}
    assert tf.config.experimental.tensor_float_32_execution_enabled()
