"""Correct ports of spellings that are common in research code."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from forward.forward_kit import Net, assert_passes, compare, only_error, stack
from keras import layers
from torch import nn


class Written(layers.Layer):
    """Written(lambda w, x: ..., name=shape, ...): weights by keyword, and the layer as a function."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        self.held = {name: self.add_weight(shape, "random_normal", name=name) for name, shape in shapes.items()}

    def call(self, x):
        return self.function({name: tf.convert_to_tensor(weight) for name, weight in self.held.items()}, x)


def test_a_norm_that_scales_its_gain_and_its_offset_separately():
    def group_norm(w, x):
        grouped = tf.reshape(x, [-1, 4, 4, 2, 3])
        mean, variance = tf.nn.moments(grouped, [1, 2, 4], keepdims=True)
        scale, shift = (tf.reshape(w[name], [2, 3]) for name in ("scale", "shift"))
        gain = tf.math.rsqrt(variance + 1e-5)
        offset = -mean * gain
        gain, offset = gain * scale, offset * scale
        offset += shift
        return tf.reshape(grouped * gain + offset, [-1, 4, 4, 6])

    shape = (2, 4, 4, 3)
    reference = stack(shape, layers.Conv2D(6, 1), Written(group_norm, scale=(6,), shift=(6,)), layers.Conv2D(2, 1))
    assert_passes(compare(reference, nn.Sequential(nn.Conv2d(3, 6, 1), nn.GroupNorm(2, 6), nn.Conv2d(6, 2, 1)), shape))


def test_a_bias_is_not_blamed_for_the_fault_of_the_norm_that_removes_it():
    def instance_norm(w, x):
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, w["shift"], w["scale"], 1e-5)

    shape, norm = (2, 4, 4, 3), Written(instance_norm, scale=(6,), shift=(6,))
    reference = stack(shape, layers.Conv2D(6, 1, use_bias=False), norm, layers.ReLU(), layers.Conv2D(2, 1))
    port = nn.Sequential(nn.Conv2d(3, 6, 1), nn.InstanceNorm2d(6), nn.ReLU(), nn.Conv2d(6, 2, 1))
    finding = only_error(compare(reference, port, shape), "bias")
    assert (finding.fix, finding.port) == ("Use affine=True.", ("1",))


def test_heads_stacked_along_the_batch_against_a_fused_key_and_value():
    def attend(w, x):
        sources = {"q": tf.tanh(x), "k": x, "v": x}
        q, k, v = (tf.concat(tf.split(sources[name] @ w[name], 2, axis=2), axis=0) for name in "qkv")
        mixed = tf.nn.softmax(q @ tf.transpose(k, [0, 2, 1]) / 2) @ v
        return tf.concat(tf.split(mixed, 2, axis=0), axis=2) @ w["out"]

    reference = stack((3, 5, 8), Written(attend, **dict.fromkeys(["q", "k", "v", "out"], (8, 8))))
    attention = nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
    assert_passes(compare(reference, Net(lambda m, x: m.attend(x.tanh(), x, x)[0], attend=attention), (3, 5, 8)))


@pytest.mark.parametrize("given", [lambda ids: ids, lambda ids: torch.LongTensor(ids.numpy())], ids=["tensor", "numpy"])
def test_a_table_with_a_row_of_zeros_that_is_read_twice(given):
    def look_up(w, ids):
        table = tf.concat([tf.zeros([1, 4]), w["table"][1:]], 0)
        return tf.tanh(tf.gather(table, ids) @ w["mix"]) + tf.gather(table, ids[:, ::-1])

    def forward(m, ids):
        return m.mix(m.table(given(ids))).tanh() + m.table(given(ids).flip(1))

    reference = stack((2, 3), Written(look_up, table=(7, 4), mix=(4, 4)), dtype="int32")
    port = Net(forward, table=nn.Embedding(7, 4, padding_idx=0), mix=nn.Linear(4, 4, bias=False))
    assert_passes(compare(reference, port, np.array([[0, 1, 6], [3, 0, 2]], "int32")))


LINKS = np.triu(np.ones((5, 5), "float32")) / 3
SPARSE = {
    "held": lambda links, x: torch.sparse.mm(torch.from_numpy(LINKS).to_sparse(), x),
    "converted": lambda links, x: torch.spmm(links.to_sparse(), x),
    "made": lambda links, x: torch.sparse_coo_tensor(links.nonzero().T, links[links != 0], (5, 5)) @ x,
}


@pytest.mark.parametrize("spelling", SPARSE)
def test_sparse_tensors_in_the_port(spelling):
    x, links = keras.Input((3,), batch_size=5), keras.Input((5,), batch_size=5)
    mixed = keras.ops.matmul(links, layers.Dense(4)(x))
    reference = keras.Model([x, links], layers.Dense(2)(layers.ReLU()(mixed)))

    def port(activation):
        def forward(m, x, links):
            return m.last(activation(SPARSE[spelling](links, m.first(x))))

        return Net(forward, first=nn.Linear(3, 4), last=nn.Linear(4, 2))

    inputs = [np.random.default_rng(0).normal(size=(5, 3)).astype("float32"), LINKS]
    assert_passes(compare(reference, port(torch.relu), inputs))
    only_error(compare(reference, port(torch.tanh), inputs), "activation")
