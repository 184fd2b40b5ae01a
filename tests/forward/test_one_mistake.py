"""Mistakes that show in several places are still one finding."""

import functools

import keras
import pytest
import tensorflow as tf
import torch
from forward.forward_kit import Net, assert_passes, compare, only_error, stack
from keras import layers
from torch import nn

SEQUENCE, PICTURE = (2, 5, 8), (2, 4, 4, 3)


@functools.cache
def encoder():
    x = y = keras.Input(SEQUENCE[1:])
    for _ in range(2):
        y = layers.LayerNormalization(epsilon=1e-5)(y + layers.MultiHeadAttention(2, 4)(y, y))
    return keras.Model(x, layers.Dense(3)(y))


class ByHand(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        weights = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Stock(nn.MultiheadAttention):
    def __init__(self, heads):
        super().__init__(8, heads, batch_first=True)

    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize(("attention", "heads"), [(ByHand, 4), (Stock, 4), (Stock, 1)])
def test_another_number_of_heads(attention, heads):
    def forward(m, x):
        for attend, norm in zip(m.attend, m.norms, strict=True):
            x = norm(x + attend(x))
        return m.out(x)

    attend, norms = nn.ModuleList(attention(heads) for _ in range(2)), nn.ModuleList(nn.LayerNorm(8) for _ in range(2))
    report = compare(encoder(), Net(forward, attend=attend, norms=norms, out=nn.Linear(8, 3)), SEQUENCE)
    assert "2 heads" in only_error(report, "layout").fix


class Sampling(layers.Layer):
    def call(self, mean, log_variance):
        return mean + tf.exp(0.5 * log_variance) * tf.random.normal(tf.shape(mean))


@pytest.mark.parametrize("fused", [False, True])
def test_a_mean_and_a_log_variance_swapped_in_the_sample(fused):
    x = keras.Input((6,))
    hidden = layers.Dense(5, "relu")(x)
    mean, log_variance = layers.Dense(3, name="mean")(hidden), layers.Dense(3, name="log_variance")(hidden)
    reference = keras.Model(x, [layers.Dense(6)(Sampling()(mean, log_variance)), mean, log_variance])

    def port(order):
        def forward(m, x):
            hidden = m.hidden(x).relu()
            both = m.both(hidden).chunk(2, 1) if fused else (m.mean(hidden), m.log_variance(hidden))
            centre, spread = both[::order]
            return m.out(centre + (0.5 * spread).exp() * torch.randn_like(centre)), *both

        heads = {"both": nn.Linear(5, 6)} if fused else {"mean": nn.Linear(5, 3), "log_variance": nn.Linear(5, 3)}
        return Net(forward, hidden=nn.Linear(6, 5), out=nn.Linear(3, 6), **heads)

    assert_passes(compare(reference, port(1), (4, 6)))
    only_error(compare(reference, port(-1), (4, 6)), "wiring")


def test_a_missing_permute_before_the_heads_of_a_detector_are_joined():
    x = keras.Input(PICTURE[1:])
    fine = layers.Conv2D(5, 3, padding="same", activation="relu")(x)
    coarse = layers.Conv2D(5, 2, 2, activation="relu")(fine)
    boxes = [layers.Reshape((-1, 4))(layers.Conv2D(8, 1)(level)) for level in (fine, coarse)]
    reference = keras.Model(x, layers.Concatenate(1)(boxes))

    def port(order):
        def forward(m, x):
            fine = m.fine(x).relu()
            levels = zip(m.heads, (fine, m.coarse(fine).relu()), strict=True)
            return torch.cat([head(level).permute(order).reshape(2, -1, 4) for head, level in levels], 1)

        heads = nn.ModuleList(nn.Conv2d(5, 8, 1) for _ in range(2))
        return Net(forward, fine=nn.Conv2d(3, 5, 3, padding=1), coarse=nn.Conv2d(5, 5, 2, 2), heads=heads)

    assert_passes(compare(reference, port((0, 2, 3, 1)), PICTURE))
    only_error(compare(reference, port((0, 1, 2, 3)), PICTURE), "layout")


def test_a_factor_that_moved_past_a_layer_is_not_blamed_beside_a_fault():
    first, second = layers.Dense(5, use_bias=False), layers.Dense(4, use_bias=False)
    reference = stack((3, 6), first, second, layers.Rescaling(3.0), layers.Activation("tanh"), layers.Dense(2))

    def port(act):
        def forward(m, x):
            return m.out(act(m.second(m.first(3 * x))))

        return Net(forward, first=nn.Linear(6, 5, False), second=nn.Linear(5, 4, False), out=nn.Linear(4, 2))

    assert_passes(compare(reference, port(torch.tanh), (3, 6)))
    only_error(compare(reference, port(torch.relu), (3, 6)), "activation")


@pytest.mark.parametrize("is_first", [True, False])
def test_norms_on_the_other_side_of_every_residual_sum(is_first):
    x = y = keras.Input(SEQUENCE[1:])
    y = layers.Dense(8)(y)
    for block in (
        lambda y: layers.MultiHeadAttention(2, 4)(y, y),
        lambda y: layers.Dense(8)(layers.Dense(12, "relu")(y)),
    ):
        norm = layers.LayerNormalization(epsilon=1e-5)
        y = y + block(norm(y)) if is_first else norm(y + block(y))
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True, norm_first=not is_first)
    report = compare(
        keras.Model(x, layers.Dense(2)(y)), nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 2)), SEQUENCE
    )
    assert f"norm_first={is_first}" in only_error(report, "layer-order").fix


def test_an_activation_before_the_sum_of_a_residual_block():
    x = keras.Input((6,))
    reference = keras.Model(x, layers.Dense(2)(layers.ReLU()(x + layers.Dense(6)(x))))
    port = Net(lambda m, x: m.out(x + m.block(x).relu()), block=nn.Linear(6, 6), out=nn.Linear(6, 2))
    assert only_error(compare(reference, port, (3, 6)), "layer-order").fix == "Write relu(x + y)."


def test_a_causal_convolution_cut_at_the_wrong_end():
    reference = stack(SEQUENCE, layers.Conv1D(4, 3, padding="causal", activation="relu"), layers.Conv1D(2, 1))

    def port(kept):
        parts = {"causal": nn.Conv1d(8, 4, 3, padding=2), "out": nn.Conv1d(4, 2, 1)}
        return Net(lambda m, x: m.out(m.causal(x)[..., kept].relu()), **parts)

    assert_passes(compare(reference, port(slice(-2)), SEQUENCE))
    assert "(2, 0)" in only_error(compare(reference, port(slice(2, None)), SEQUENCE), "padding").fix


def test_an_input_divided_by_variances():
    reference = stack(
        PICTURE, layers.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.04, 0.09, 0.16]), layers.Conv2D(2, 3)
    )
    mean, variance = torch.tensor([[0.4, 0.5, 0.6], [0.04, 0.09, 0.16]])[..., None, None]
    only_error(
        compare(reference, Net(lambda m, x: m.conv((x - mean) / variance), conv=nn.Conv2d(3, 2, 3)), PICTURE), "scale"
    )


def test_heads_split_without_a_transpose():
    class Unturned(ByHand):
        def forward(self, x):
            q, k, v = (part.reshape(len(x), 2, 5, 4) for part in self.qkv(x).chunk(3, -1))
            return self.out(((q @ k.mT / 2).softmax(-1) @ v).transpose(1, 2).flatten(2))

    x = keras.Input(SEQUENCE[1:])
    report = compare(keras.Model(x, layers.MultiHeadAttention(2, 4)(x, x)), Unturned(2), SEQUENCE)
    assert ".transpose(1, 2)" in only_error(report, "layout").fix


def test_a_mean_over_the_whole_batch():
    reference = stack((3, 6), layers.Dense(4), layers.Lambda(lambda x: x - tf.reduce_mean(x, 1, keepdims=True)))
    port = Net(lambda m, x: (y := m.first(x)) - y.mean(), first=nn.Linear(6, 4))
    assert only_error(compare(reference, port, (3, 6)), "axis").fix == "Use dim=1, keepdim=True."


def test_a_result_that_is_thrown_away():
    x = y = keras.Input((6,))
    for _ in range(3):
        y = y + layers.Dense(6)(layers.ReLU()(layers.LayerNormalization(epsilon=1e-5)(layers.Dense(6)(y))))

    def forward(m, x):
        y = m.norm(m.first(x))
        y = x.relu()
        return x + m.second(y)

    blocks = [Net(forward, first=nn.Linear(6, 6), norm=nn.LayerNorm(6), second=nn.Linear(6, 6)) for _ in range(3)]
    finding = only_error(compare(keras.Model(x, y), nn.Sequential(*blocks), (3, 6)), "wiring")
    assert any("y = x.relu()" in place.source for place in finding.where[:3])


def test_outputs_in_another_order():
    x = keras.Input((6,))
    hidden = layers.Dense(4, "tanh")(x)
    reference = keras.Model(x, [hidden, layers.Dense(4, "relu")(hidden)])

    def forward(m, x):
        hidden = m.first(x).tanh()
        result = m.second(hidden).relu()
        return result, hidden

    report = compare(reference, Net(forward, first=nn.Linear(6, 4), second=nn.Linear(4, 4)), (3, 6))
    assert any("return result, hidden" in place.source for place in only_error(report, "wiring").where[:2])


def test_a_positional_encoding_that_is_wrong_or_missing():
    def encoding(base):
        positions = torch.arange(5.0)[:, None]
        rates = base ** (-torch.arange(8) / 8)
        return (positions * rates).sin()

    reference = stack(SEQUENCE, layers.Dense(8), layers.Lambda(lambda x: x + encoding(100).numpy()), layers.Dense(2))

    def port(table):
        return Net(lambda m, x: m.out(table(m.first(x))), first=nn.Linear(8, 8), out=nn.Linear(8, 2))

    wrong = only_error(compare(reference, port(lambda x: x + encoding(1000)), SEQUENCE), "scale")
    assert "rates = base" in wrong.where[0].source
    assert "positional" in only_error(compare(reference, port(lambda x: x), SEQUENCE), "missing-layer").message


def test_noise_that_stays_on_in_evaluation_mode():
    reference = stack((3, 6), layers.GaussianNoise(0.1), layers.Dense(2))
    port = Net(lambda m, x: m.out(x + 0.1 * torch.randn_like(x)), out=nn.Linear(6, 2))
    assert "self.training" in only_error(compare(reference, port, (3, 6)), "mode").fix


def test_an_lstm_with_a_layer_too_many_and_one_that_gives_its_cell_state():
    reference = stack(SEQUENCE, layers.LSTM(4), layers.Dense(2))

    def port(depth, which):
        lstm = nn.LSTM(8, 4, depth, batch_first=True)
        return Net(lambda m, x: m.out(m.lstm(x)[1][which][-1]), lstm=lstm, out=nn.Linear(4, 2))

    assert "num_layers" in only_error(compare(reference, port(2, 0), SEQUENCE), "extra-layer").fix
    assert "cell state" in only_error(compare(reference, port(1, 1), SEQUENCE), "wiring").port_does


def test_the_padding_token_of_a_large_vocabulary_is_tried():
    reference = stack((2, 5), layers.Embedding(9999, 4, mask_zero=True), layers.GlobalAveragePooling1D(), dtype="int32")
    port = Net(lambda m, tokens: m.table(tokens).mean(1), table=nn.Embedding(9999, 4))
    only_error(compare(reference, port, None), "mask")


def test_the_last_step_of_a_bidirectional_layer():
    reference = stack(SEQUENCE, layers.Bidirectional(layers.GRU(3)), layers.Dense(2))
    parts = {"gru": nn.GRU(8, 3, batch_first=True, bidirectional=True), "out": nn.Linear(6, 2)}
    report = compare(reference, Net(lambda m, x: m.out(m.gru(x)[0][:, -1]), **parts), SEQUENCE)
    assert "last state of each direction" in only_error(report, "recurrent").fix
