"""One function in two forms: layers that are split, joined or written as another kind."""

import keras
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from forward.forward_kit import Net, assert_passes, compare, only_error, stack
from keras import layers, ops
from torch import nn

SEQUENCE, VECTOR = (2, 6, 8), (3, 6)
TOKENS = {"x": {"shape": (2, 7), "dtype": "int32", "range": [0, 11]}}


def model_of(shape, function, dtype="float32"):
    x = keras.Input(shape[1:], dtype=dtype)
    return keras.Model(x, function(x))


class Head(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(8, 2) for _ in range(3))
        self.scale = scale

    def forward(self, x):
        keys = self.key(x)
        return (self.query(x) @ keys.transpose(-2, -1) * self.scale).softmax(-1) @ self.value(x)


def test_a_module_for_each_head():
    reference = model_of(SEQUENCE, lambda x: layers.Dense(2)(x + layers.MultiHeadAttention(4, 2)(x, x)))

    def port(scale):
        def forward(m, x):
            return m.out(x + m.mix(torch.cat([head(x) for head in m.heads], -1)))

        heads = nn.ModuleList(Head(scale) for _ in range(4))
        return Net(forward, heads=heads, mix=nn.Linear(8, 8), out=nn.Linear(8, 2))

    report = compare(reference, port(2**-0.5), SEQUENCE)
    assert_passes(report)
    assert "split into several" in report.findings[0].message
    assert "0.707107" in only_error(compare(reference, port(8**-0.5), SEQUENCE), "scale").fix


def test_a_reference_with_layers_for_each_head():
    def head(x):
        query, key, value = (layers.Dense(4)(x) for _ in range(3))
        return ops.matmul(ops.softmax(ops.matmul(query, ops.transpose(key, (0, 2, 1))) / 2), value)

    reference = model_of(SEQUENCE, lambda x: x + layers.Dense(8)(layers.Concatenate()([head(x), head(x)])))

    def port(heads):
        return Net(lambda m, x: x + m.attend(x, x, x)[0], attend=nn.MultiheadAttention(8, heads, batch_first=True))

    report = compare(reference, port(2), SEQUENCE)
    assert_passes(report)
    assert report.coverage == {"reference_weights": 14, "paired_weights": 14}
    only_error(compare(reference, port(4), SEQUENCE), "layout")


def test_a_sum_of_two_layers_for_one_that_reads_both():
    reference = model_of(VECTOR, lambda x: layers.Dense(4, "tanh")(ops.concatenate([layers.Dense(6, "relu")(x), x], 1)))

    def port(act):
        parts = {"first": nn.Linear(6, 6), "direct": nn.Linear(6, 4, False), "second": nn.Linear(6, 4)}
        return Net(lambda m, x: act(m.direct(x) + m.second(m.first(x).relu())), **parts)

    assert_passes(compare(reference, port(torch.tanh), VECTOR))
    only_error(compare(reference, port(torch.relu), VECTOR), "activation")


def test_additive_attention():
    def attend(x):
        return layers.AdditiveAttention()([layers.Dense(4)(x), layers.Dense(4)(x)])

    def port(act):
        def forward(m, x):
            query, value = m.query(x), m.value(x)
            return m.score(act(query[:, :, None] + value[:, None])).squeeze(-1).softmax(-1) @ value

        return Net(forward, query=nn.Linear(8, 4), value=nn.Linear(8, 4), score=nn.Linear(4, 1, bias=False))

    reference = model_of(SEQUENCE, attend)
    assert_passes(compare(reference, port(torch.tanh), SEQUENCE))
    only_error(compare(reference, port(torch.relu), SEQUENCE), "activation")


def test_one_layer_that_reads_both_for_a_sum_of_two():
    def scores(x):
        summary = layers.GlobalAveragePooling1D(keepdims=True)(x)
        return layers.Dense(1)(ops.tanh(layers.Dense(4)(layers.Dense(5, "tanh")(x)) + layers.Dense(4)(summary)))

    def port(act):
        def forward(m, x):
            return m.score(act(m.both(torch.cat([x.mean(1, keepdim=True).repeat(1, 6, 1), m.first(x).tanh()], -1))))

        return Net(forward, first=nn.Linear(8, 5), both=nn.Linear(13, 4), score=nn.Linear(4, 1))

    reference = model_of(SEQUENCE, scores)
    assert_passes(compare(reference, port(torch.tanh), SEQUENCE))
    only_error(compare(reference, port(torch.relu), SEQUENCE), "activation")


def test_a_flatten_in_another_order_into_a_recurrent_layer():
    shape = (2, 5, 6, 1)
    reference = stack(shape, layers.Conv2D(4, 1, activation="relu"), layers.Reshape((5, 24)), layers.LSTM(3))
    parts = {"conv": nn.Conv2d(1, 4, 1), "lstm": nn.LSTM(24, 3, batch_first=True)}
    report = compare(
        reference, Net(lambda m, x: m.lstm(m.conv(x).relu().transpose(1, 2).flatten(2))[1][0][0], **parts), shape
    )
    assert_passes(report)
    assert "flatten into lstm" in report.findings[0].message
    mixing_time_in = Net(lambda m, x: m.lstm(m.conv(x).relu().reshape(-1, 5, 24))[1][0][0], **parts)
    assert compare(reference, mixing_time_in, shape).verdict == "fail"


def test_a_window_as_wide_as_the_embedding():
    reference = stack((2, 7), layers.Embedding(11, 6), layers.Conv1D(4, 3), layers.GlobalMaxPooling1D(), dtype="int32")
    parts = {"table": nn.Embedding(11, 6), "conv": nn.Conv2d(1, 4, (3, 6))}
    assert_passes(compare(reference, Net(lambda m, x: m.conv(m.table(x)[:, None]).amax((2, 3)), **parts), TOKENS))


def test_a_transposed_convolution_of_one_pixel_for_a_dense_layer():
    picture = [layers.Reshape((4, 4, 2)), layers.ReLU(), layers.Conv2D(3, 3)]
    reference = stack(VECTOR, layers.Dense(32, use_bias=False), *picture)
    first = nn.ConvTranspose2d(6, 2, 4, bias=False)
    assert_passes(
        compare(reference, nn.Sequential(nn.Unflatten(1, (6, 1, 1)), first, nn.ReLU(), nn.Conv2d(2, 3, 3)), VECTOR)
    )


class Tied(layers.Layer):
    def build(self, shape):
        self.table, self.bias = self.add_weight((11, 6)), self.add_weight((11,))

    def call(self, tokens):
        return tf.matmul(tf.tanh(tf.gather(self.table, tokens)), self.table, transpose_b=True) + self.bias


def test_an_embedding_that_is_also_the_output_layer():
    reference = stack((2, 7), Tied(), dtype="int32")
    port = nn.Sequential(nn.Embedding(11, 6), nn.Tanh(), nn.Linear(6, 11))
    only_error(compare(reference, port, TOKENS), "wiring")
    port[2].weight = port[0].weight
    assert_passes(compare(reference, port, TOKENS))


class Gumbel(layers.Layer):
    def call(self, x):
        return tf.nn.softmax((x - tf.math.log(-tf.math.log(tf.random.uniform(tf.shape(x), 1e-20)))) / 0.5)


def gated(x):
    return layers.Dense(5, "sigmoid")(x) * layers.Dense(5)(x)


def bag():
    return stack((2, 7), layers.Embedding(11, 4), layers.GlobalAveragePooling1D(), dtype="int32")


def gumbel(temperature):
    return Net(lambda m, x: F.gumbel_softmax(m.first(x), temperature), first=nn.Linear(6, 4))


@pytest.mark.parametrize(
    ("reference", "inputs", "right", "wrong"),
    [
        (
            lambda: model_of(VECTOR, gated),
            VECTOR,
            nn.Sequential(nn.Linear(6, 10), nn.GLU()),
            nn.Sequential(nn.Linear(6, 10), nn.GLU(), nn.ReLU()),
        ),
        (bag, TOKENS, nn.EmbeddingBag(11, 4), nn.EmbeddingBag(11, 4, mode="sum")),
        (lambda: stack(VECTOR, layers.Dense(4), Gumbel()), VECTOR, gumbel(0.5), gumbel(1.0)),
    ],
    ids=["glu", "embedding-bag", "gumbel-softmax"],
)
def test_a_function_of_pytorch_that_does_several_things(reference, inputs, right, wrong):
    assert_passes(compare(reference, right, inputs))
    assert compare(reference, wrong, inputs).verdict == "fail"


def test_a_gru_with_a_layer_for_each_gate():
    def forward(m, x):
        state = x.new_zeros(len(x), 4)
        for step in x.unbind(1):
            keep, reset = (gate(torch.cat([step, state], 1)).sigmoid() for gate in (m.keep, m.reset))
            state = keep * state + (1 - keep) * m.candidate(torch.cat([step, reset * state], 1)).tanh()
        return state

    port = Net(forward, **{name: nn.Linear(12, 4) for name in ("keep", "reset", "candidate")})
    assert_passes(compare(stack(SEQUENCE, layers.GRU(4, reset_after=False)), port, SEQUENCE))


def test_a_gate_that_is_split_after_its_conditioning_is_added():
    def gated(x):
        other = ops.tanh(x)
        values, gates = (layers.Dense(4)(x) + layers.Dense(4, use_bias=False)(other) for _ in range(2))
        return ops.tanh(values) * ops.sigmoid(gates)

    def forward(m, x):
        values, gates = (m.both(x) + m.conditioning(x.tanh())).chunk(2, 1)
        return values.tanh() * gates.sigmoid()

    port = Net(forward, both=nn.Linear(6, 8), conditioning=nn.Linear(6, 8, bias=False))
    assert_passes(compare(model_of(VECTOR, gated), port, VECTOR))


def test_a_bag_that_leaves_its_padding_out():
    reference = stack((2, 7), layers.Embedding(11, 4, mask_zero=True), layers.GlobalAveragePooling1D(), dtype="int32")
    assert_passes(compare(reference, nn.EmbeddingBag(11, 4, padding_idx=0), TOKENS))
    only_error(compare(reference, nn.EmbeddingBag(11, 4), TOKENS), "mask")
