"""Each kind of layer pairs with no map, and passes when it is right."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from forward.forward_kit import Net, assert_passes, compare, only_error, stack
from keras import layers
from torch import nn

IMAGE, VOLUME, SEQUENCE = (2, 6, 6, 4), (2, 4, 4, 4, 3), (2, 5, 4)
TOKENS = np.array([[3, 1, 4, 0, 0], [2, 7, 1, 8, 2], [5, 5, 0, 0, 0]], dtype="int32")


def channels_last(module):
    return Net(lambda m, x: m.inner(x.movedim(1, -1)).movedim(-1, 1), inner=module)


RIGHT = {
    "convolutions": (
        IMAGE,
        lambda: [
            layers.SeparableConv2D(4, 3, depth_multiplier=2, padding="same"),
            layers.Conv2D(8, 3, groups=2, dilation_rate=2, padding="same"),
            layers.Conv2DTranspose(8, 4, strides=2, padding="same"),
            layers.PReLU(shared_axes=[1, 2]),
            layers.LayerNormalization(),
            layers.Dense(3),
        ],
        lambda: nn.Sequential(
            nn.Conv2d(4, 8, 3, padding=1, groups=4, bias=False),
            nn.Conv2d(8, 4, 1),
            nn.Conv2d(4, 8, 3, padding=2, dilation=2, groups=2),
            nn.ConvTranspose2d(8, 8, 4, 2, 1),
            nn.PReLU(8),
            channels_last(nn.LayerNorm(8, eps=1e-3)),
            nn.Conv2d(8, 3, 1),
        ),
    ),
    "volume": (
        VOLUME,
        lambda: [
            layers.Conv3D(4, 3, padding="same"),
            layers.GroupNormalization(-1),
            layers.MaxPooling3D(),
            layers.Flatten(),
            layers.Dense(3),
        ],
        lambda: nn.Sequential(
            nn.Conv3d(3, 4, 3, padding=1),
            nn.InstanceNorm3d(4, 1e-3, affine=True),
            nn.MaxPool3d(2),
            nn.Flatten(),
            nn.Linear(32, 3),
        ),
    ),
    "flatten-then-norm": (
        IMAGE,
        lambda: [
            layers.Conv2D(4, 3),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.BatchNormalization(momentum=0.9),
            layers.Dense(3),
        ],
        lambda: nn.Sequential(
            nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Dropout(0.3), nn.BatchNorm1d(64, 1e-3), nn.Linear(64, 3)
        ),
    ),
    "dense-into-a-picture": (
        (3, 5),
        lambda: [
            layers.Dense(27),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Reshape((3, 3, 3)),
            layers.UpSampling2D(),
            layers.Conv2D(2, 3),
        ],
        lambda: nn.Sequential(
            nn.Linear(5, 27),
            nn.BatchNorm1d(27, 1e-3),
            nn.ReLU(),
            nn.Unflatten(1, (3, 3, 3)),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(3, 2, 3),
        ),
    ),
    "norm-over-a-whole-picture": (
        (2, 4, 4, 4),
        lambda: [layers.Conv2D(4, 1), layers.LayerNormalization(axis=[1, 2, 3]), layers.Conv2D(2, 3)],
        lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.LayerNorm((4, 4, 4), eps=1e-3), nn.Conv2d(4, 2, 3)),
    ),
    "causal-1d": (
        SEQUENCE,
        lambda: [
            layers.Conv1D(6, 2, dilation_rate=2, padding="causal"),
            layers.RMSNormalization(epsilon=1e-6),
            layers.GlobalMaxPooling1D(),
        ],
        lambda: Net(
            lambda m, x: m.norm(m.conv(F.pad(x, (2, 0))).mT).amax(1),
            conv=nn.Conv1d(4, 6, 2, dilation=2),
            norm=nn.RMSNorm(6, 1e-6),
        ),
    ),
    "pool-and-projection-commute": (
        IMAGE,
        lambda: [layers.Conv2D(5, 1), layers.AveragePooling2D(2), layers.ReLU(), layers.Conv2D(2, 1)],
        lambda: nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(4, 5, 1), nn.ReLU(), nn.Conv2d(5, 2, 1)),
    ),
    "stacked-recurrent": (
        SEQUENCE,
        lambda: [
            layers.Bidirectional(layers.GRU(3, return_sequences=True)),
            layers.Dropout(0.2),
            layers.Bidirectional(layers.GRU(3, return_sequences=True)),
            layers.SimpleRNN(4),
        ],
        lambda: Net(
            lambda m, x: m.rnn(m.gru(x)[0])[1][0],
            gru=nn.GRU(4, 3, 2, batch_first=True, bidirectional=True, dropout=0.2),
            rnn=nn.RNN(6, 4, batch_first=True),
        ),
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_port_passes_with_every_weight_paired(name):
    if name == "causal-1d" and not hasattr(layers, "RMSNormalization"):
        pytest.skip("this Keras has no RMSNormalization")
    shape, reference, port = RIGHT[name]
    report = compare(stack(shape, *reference()), port(), shape)
    assert_passes(report)
    assert report.coverage["paired_weights"] == report.coverage["reference_weights"] > 0


def gated_by_hand(m, x):
    hidden = memory = x.new_zeros(len(x), 3)
    for step in x.unbind(1):
        leave, enter, candidate, forget = m.gates(torch.cat([hidden, step], 1)).chunk(4, 1)
        memory = forget.sigmoid() * memory + enter.sigmoid() * candidate.tanh()
        hidden = leave.sigmoid() * memory.tanh()
    return m.out(hidden)


def test_a_hand_written_lstm_with_its_own_gate_order():
    port = Net(gated_by_hand, gates=nn.Linear(7, 12), out=nn.Linear(3, 2))
    assert_passes(compare(stack(SEQUENCE, layers.LSTM(3), layers.Dense(2)), port, SEQUENCE))


def last_real_step(m, tokens):
    outputs = m.lstm(m.embed(tokens))[0]
    return m.out(outputs[torch.arange(len(tokens)), (tokens != 0).sum(1) - 1])


def test_padding_may_be_skipped_by_picking_the_last_real_step():
    reference = stack(
        TOKENS.shape, layers.Embedding(9, 4, mask_zero=True), layers.LSTM(3), layers.Dense(2), dtype="int32"
    )
    parts = {"embed": nn.Embedding(9, 4), "lstm": nn.LSTM(4, 3, batch_first=True), "out": nn.Linear(3, 2)}
    assert_passes(compare(reference, Net(last_real_step, **parts), TOKENS))
    wrong = Net(lambda m, tokens: m.out(m.lstm(m.embed(tokens))[1][0][0]), **parts)
    assert "pack_padded_sequence" in only_error(compare(reference, wrong, TOKENS), "mask").fix


def test_a_port_that_forgot_batch_first_is_not_rescued_by_another_input_layout():
    port = Net(lambda m, x: m.out(m.gru(x)[0]), gru=nn.GRU(4, 3), out=nn.Linear(3, 2))
    finding = only_error(
        compare(stack(SEQUENCE, layers.GRU(3, return_sequences=True), layers.Dense(2)), port, SEQUENCE), "recurrent"
    )
    assert "batch_first" in finding.fix


def test_a_gru_that_resets_before_the_product():
    port = Net(lambda m, x: m.gru(x)[1][0], gru=nn.GRU(4, 3, batch_first=True))
    assert (
        "reset_after=False"
        in only_error(compare(stack(SEQUENCE, layers.GRU(3, reset_after=False)), port, SEQUENCE), "recurrent").fix
    )


def encoder():
    x = keras.Input((5, 8))
    attended = layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x)
    y = layers.LayerNormalization(epsilon=1e-5)(x + layers.Dropout(0.1)(attended))
    fed = layers.Dense(8)(layers.Dropout(0.1)(layers.Dense(12, activation="relu")(y)))
    return keras.Model(x, layers.LayerNormalization(epsilon=1e-5)(y + layers.Dropout(0.1)(fed)))


def test_keras_attention_against_the_stock_encoder_layer():
    reference = encoder()
    assert_passes(compare(reference, nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), (3, 5, 8)))
    report = compare(reference, nn.TransformerEncoderLayer(8, 4, 12, batch_first=True), (3, 5, 8))
    assert report.verdict == "fail" and report.findings[0].cause == "layout", str(report)


def twin_heads():
    x = keras.Input((4,))
    trunk = layers.Dense(6, activation="relu")(x)
    heads = [layers.Dense(3)(layers.Dense(5, activation="relu")(trunk)) for _ in range(3)]
    return keras.Model(x, heads[0] * heads[1] - heads[2])


def test_tied_branches_are_settled_where_they_merge():
    def forward(m, x):
        third, second, first = (head(m.trunk(x).relu()) for head in m.heads)
        return second * first - third

    def once(m, x):
        trunk = m.trunk(x).relu()
        third, second, first = (head(trunk) for head in m.heads)
        return second * first - third

    heads = nn.ModuleList(nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)) for _ in range(3))
    for function in (once, forward):
        assert_passes(compare(twin_heads(), Net(function, trunk=nn.Linear(4, 6), heads=heads), (3, 4)))


class TiedDecoder(tf.Module):
    def __init__(self):
        self.table = tf.Variable(tf.random.normal([9, 4]), name="table")
        self.start = tf.Variable(tf.zeros([1, 1, 4]), name="start")

    def __call__(self, tokens):
        x = tf.concat([tf.tile(self.start, [3, 1, 1]), tf.gather(self.table, tokens)], 1)
        return {"logits": tf.matmul(tf.tanh(x), self.table, transpose_b=True), "states": [x]}


def decode(m, tokens):
    x = torch.cat([m.start.expand(3, 1, -1), m.embed(tokens)], 1)
    return {"states": [x], "logits": m.out(x.tanh())}


def test_tied_weights_bare_parameters_and_nested_outputs():
    port = Net(decode, embed=nn.Embedding(9, 4), out=nn.Linear(4, 9, bias=False), start=torch.zeros(4))
    assert "shares one weight" in only_error(compare(TiedDecoder(), port, TOKENS), "wiring").message
    port.out.weight = port.embed.weight
    assert_passes(compare(TiedDecoder(), port, TOKENS))


def test_a_shared_layer_with_two_inputs():
    left, right, tower = keras.Input((4,)), keras.Input((4,)), layers.Dense(3, activation="tanh")
    reference = keras.Model([left, right], tower(left) - 2 * tower(right))
    port = Net(lambda m, a, b: -2 * m.tower(b).tanh() + m.tower(a).tanh(), tower=nn.Linear(4, 3))
    assert_passes(compare(reference, port, [(2, 4), (2, 4)]))
    swapped = Net(lambda m, a, b: m.tower(b).tanh() - 2 * m.tower(a).tanh(), tower=nn.Linear(4, 3))
    assert compare(reference, swapped, [(2, 4), (2, 4)]).verdict == "fail"


def test_an_operation_that_the_twin_lacks_is_compared_by_value():
    reference = stack((2, 4), layers.Dense(4), layers.Lambda(lambda x: tf.math.bessel_i0e(x)), layers.Dense(2))
    parts = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 2)}
    assert_passes(compare(reference, Net(lambda m, x: m.second(torch.special.i0e(m.first(x))), **parts), (2, 4)))
    assert (
        compare(reference, Net(lambda m, x: m.second(torch.special.i1e(m.first(x))), **parts), (2, 4)).verdict == "fail"
    )
