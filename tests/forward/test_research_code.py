"""Habits of research code, and ports that are built otherwise than their reference."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from forward.forward_kit import Net, assert_passes, compare, errors, only_error, stack
from keras import layers
from torch import nn

import portproof
from portproof.mapping import sweep
from portproof_shared import behaviour

ROWS = (5, 4)
EDGES = np.random.RandomState(0).rand(5, 5).astype("float32")


class Function(keras.Model):
    """As Net, for Keras."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def call(self, x):
        return self.function(self, x)


def on_a_graph():
    return Function(lambda m, x: EDGES @ tf.tanh(EDGES @ m.a(x)), a=layers.Dense(4))


def test_a_sparse_attribute_is_no_state():
    port = Net(lambda m, x: m.edges @ (m.edges @ m.a(x)).tanh(), a=nn.Linear(4, 4))
    port.edges = torch.tensor(EDGES).to_sparse()
    assert_passes(compare(on_a_graph(), port, ROWS, checks="forward,state"))


def test_another_fixed_matrix_is_one_mistake():
    edges = torch.tensor(EDGES).T
    port = Net(lambda m, x: edges @ (edges @ m.a(x)).tanh(), a=nn.Linear(4, 4))
    assert "Transpose" in only_error(compare(on_a_graph(), port, ROWS), "scale").fix


def test_a_layer_on_a_buffer_that_the_reference_computes():
    reference = Function(lambda m, x: m.a(x) @ tf.transpose(m.b(tf.sin(EDGES))), a=layers.Dense(3), b=layers.Dense(3))
    port = Net(lambda m, x: m.a(x) @ m.b(m.positions.sin()).T, a=nn.Linear(4, 3), b=nn.Linear(5, 3))
    port.register_buffer("positions", torch.tensor(EDGES))
    assert_passes(compare(reference, port, ROWS))


def test_a_train_method_that_runs_the_training_is_not_called():
    class Trainer(Net):
        def train(self, epochs):
            raise AssertionError

    port = Trainer(lambda m, x: m.drop(m.a(x)), a=nn.Linear(4, 3), drop=nn.Dropout(0.5))
    assert_passes(compare(stack(ROWS, layers.Dense(3), layers.Dropout(0.5)), port, ROWS))


@pytest.mark.parametrize("mask", [lambda u: tf.floor(1.0 + u), lambda u: tf.cast(u >= 0.0, tf.float32)])
def test_dropout_at_a_rate_of_zero_is_none(mask):
    reference = Function(lambda m, x: m.b(m.a(x) * mask(tf.random.uniform(ROWS))), a=layers.Dense(4), b=layers.Dense(2))
    port = Net(lambda m, x: m.b(F.dropout(m.a(x), 0.5)), a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    only_error(compare(reference, port, ROWS), "mode")


def test_an_activation_of_the_sum_for_one_of_each_part():
    reference = Function(lambda m, x: tf.tanh(m.a(x)) + tf.tanh(m.b(x * x)), a=layers.Dense(3), b=layers.Dense(3))
    port = Net(lambda m, x: (m.a(x) + m.b(x * x)).tanh(), a=nn.Linear(4, 3), b=nn.Linear(4, 3))
    only_error(compare(reference, port, ROWS), "layer-order")


def test_a_layer_that_reads_something_else_is_given_no_new_shape():
    reference = Function(lambda m, x: m.a(tf.concat([x, x * x], 1)), a=layers.Dense(3))
    port = Net(lambda m, x: m.a(x).tanh()[:, :3], a=nn.Linear(4, 7))
    assert "built otherwise" in only_error(compare(reference, port, ROWS), "wiring").message


def test_an_extra_layer_takes_no_partner_from_the_next_block():
    x = y = keras.Input(ROWS[1:])
    for _ in range(2):
        y = y + layers.Dense(4, "tanh")(y)
        y = y + layers.Dense(4)(layers.Dense(6, "relu")(layers.LayerNormalization(epsilon=1e-5)(y)))

    def block(last):
        first = Net(lambda m, x: x + m.a(x), a=nn.Sequential(nn.Linear(4, 4), nn.Tanh(), last))
        wide = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4))
        return nn.Sequential(first, Net(lambda m, x: x + m.a(x), a=wide))

    port = nn.Sequential(block(nn.Linear(4, 4)), block(nn.Identity()))
    assert only_error(compare(keras.Model(x, y), port, ROWS), "extra-layer").port == ("0.0.a.2",)


def test_diagnosis_ends_when_its_trials_are_spent(monkeypatch):
    monkeypatch.setattr(sweep, "TRIALS", 0)
    monkeypatch.setattr(sweep, "TRIALS_PER_UNIT", 0)
    reference = stack(ROWS, layers.Dense(4, "tanh"), layers.Dense(5), layers.Dense(2, use_bias=False))
    report = compare(reference, nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 5), nn.Linear(5, 2)), ROWS)
    assert [each.cause for each in errors(report)] == ["activation"]
    assert "More layers differ" in str(report)


def test_a_reference_that_mixes_faintly_counts_as_mixing():
    def calls(batches):
        return [{"": each["x"] + 2e-4 * each["x"].mean(0)} for each in batches]

    assert behaviour.observe(calls, {"x": EDGES}).mixes


@pytest.mark.slow
def test_an_optimizer_that_is_made_with_the_network(make_folder):
    reference = """
        import tensorflow.compat.v1 as tf

        tf.disable_v2_behavior()

        def network(x):
            y = x @ tf.get_variable("w", [4, 3])
            return y, tf.train.AdamOptimizer(0.01, epsilon=1e-12).minimize(tf.reduce_mean(y**2))

        def build():
            return network

        def forward(model, x):
            return model(x)[0]

        def step(model, x):
            return model(x)[1]
    """
    port = """
        import torch

        def build():
            model = torch.nn.Linear(4, 3, bias=False)
            return model, torch.optim.Adam(model.parameters(), 0.01, eps=1e-12)

        def step(model, optimizer, x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    """
    folder = make_folder({"reference.py": reference, "port.py": port, "port.toml": "[inputs.x]\nshape = [5, 4]"})
    assert_passes(portproof.compare(folder, checks="updates"))


def test_a_saturated_sigmoid_in_the_loss_is_rounding(make_folder):
    source = """
        import torch
        import torch.nn.functional as F

        def build():
            return torch.nn.Linear(4, 1)

        def losses(model, x):
            logits, zeros = 15 + model(x).tanh() / 10, torch.zeros(5, 1)
            return {{"bce": {}}}
    """
    reference = source.format("F.binary_cross_entropy_with_logits(logits, zeros)")
    port = source.format("F.binary_cross_entropy(logits.sigmoid(), zeros)")
    folder = make_folder({"reference.py": reference, "port.py": port, "port.toml": "[inputs.x]\nshape = [5, 4]"})
    assert "unexplained" not in [each.cause for each in errors(portproof.compare(folder, checks="losses"))]
