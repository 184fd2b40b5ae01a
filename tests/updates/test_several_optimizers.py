"""A GAN, eagerly and in graph mode, and a recurrent layer's second bias."""

from __future__ import annotations

from pathlib import Path

import pytest
from updates.updates_kit import Pair

SETTINGS = """
[inputs.z]
shape = [6, 3]

[targets.real]
shape = [6, 4]
"""

EAGER = """
import keras
import tensorflow as tf
from keras.layers import Dense


def build():
    maker = keras.Sequential([keras.Input((3,)), Dense(7, activation="relu"), Dense(4)])
    judge = keras.Sequential([keras.Input((4,)), Dense(5, activation="relu"), Dense(1)])
    rate = keras.optimizers.schedules.ExponentialDecay(0.02, 500, 0.5, staircase=True)
    optimizers = [keras.optimizers.Adam(rate, 0.5, epsilon=1e-8) for rate in (rate, 0.04)]
    return {"maker": maker, "judge": judge}, optimizers


def forward(model, z):
    return model["maker"](z)


def losses(model, z, real):
    fake = tf.reduce_mean(model["judge"](model["maker"](z)))
    return {"judge": tf.square(fake) + tf.reduce_mean(tf.square(model["judge"](real) - 1)), "maker": -fake}


def step(model, optimizer, z, real):
    for name, own in (("judge", optimizer[1]), ("maker", optimizer[0])):
        with tf.GradientTape() as tape:
            loss = losses(model, z, real)[name]
        own.apply(tape.gradient(loss, model[name].trainable_variables), model[name].trainable_variables)
        for weight in model["judge"].weights if name == "judge" else ():
            weight.assign(tf.clip_by_value(weight, -0.7, 0.7))
"""

GRAPH = """
import tensorflow as tf


def network(x, name, sizes):
    with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
        return tf.layers.dense(tf.layers.dense(x, sizes[0], tf.nn.relu, name="a"), sizes[1], name="b")


def build():
    rate = tf.train.exponential_decay(0.02, tf.train.get_or_create_global_step(), 500, 0.5, staircase=True)
    return lambda z: network(z, "maker", (7, 4)), [tf.train.AdamOptimizer(rate, 0.5) for rate in (rate, 0.04)]


def losses(model, z, real):
    fake = tf.reduce_mean(network(model(z), "judge", (5, 1)))
    return {"judge": tf.square(fake) + tf.reduce_mean(tf.square(network(real, "judge", (5, 1)) - 1)), "maker": -fake}


def step(model, optimizer, z, real):
    loss = losses(model, z, real)["judge"]
    weights = tf.trainable_variables("judge")
    with tf.control_dependencies([optimizer[1].minimize(loss, var_list=weights)]):
        clipped = [weight.assign(tf.clip_by_value(weight, -0.7, 0.7)) for weight in weights]
    with tf.control_dependencies(clipped):
        loss = losses(model, z, real)["maker"]
        return optimizer[0].minimize(loss, tf.train.get_global_step(), tf.trainable_variables("maker"))
"""

PORT = """
import torch
from torch import nn

BETAS = (0.5, 0.999)


def build():
    maker = nn.Sequential(nn.Linear(3, 7), nn.ReLU(), nn.Linear(7, 4))
    judge = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 1))
    optimizers = {
        "maker": torch.optim.Adam(maker.parameters(), 0.02, BETAS),
        "judge": torch.optim.Adam(judge.parameters(), 0.04, BETAS),
    }
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers["maker"], 500, 0.5)
    return nn.ModuleDict({"maker": maker, "judge": judge}), optimizers, scheduler


def forward(model, z):
    return model["maker"](z)


def losses(model, z, real):
    fake = model["judge"](model["maker"](z)).mean()
    return {"judge": fake.square() + (model["judge"](real) - 1).square().mean(), "maker": -fake}


def step(model, optimizer, scheduler, z, real):
    optimizer["judge"].zero_grad()
    losses(model, z, real)["judge"].backward()
    optimizer["judge"].step()
    for weight in model["judge"].parameters():
        weight.data.clamp_(-0.7, 0.7)
    optimizer["maker"].zero_grad()
    losses(model, z, real)["maker"].backward()
    optimizer["maker"].step()
    scheduler.step()
"""


def check_gan(pair: Pair) -> None:
    result = pair.compare()
    result.passes()
    assert len(result.warnings) == 1
    assert "not judged" not in str(result.report)
    assert len(pair.compare(("(0.5, 0.999)", "(0.9, 0.999)")).only_error("optimizer").port) == 8
    assert "judge.0.weight" in pair.compare(("0.04", "0.02")).only_error("optimizer").port
    pair.compare(("500", "5000")).only_error("schedule")
    pair.compare(("-0.7, 0.7", "-0.1, 0.1")).only_error("constraint")
    pair.compare(('    optimizer["maker"].zero_grad()\n', "")).only_error("zero-grad", located=False)
    wrong_loss = pair.compare(('["maker"].backward()', '["judge"].backward()'))
    assert [finding.check for finding in wrong_loss.of("error")] == ["updates"]


@pytest.mark.slow
def test_a_gan(tmp_path: Path) -> None:
    check_gan(Pair(tmp_path, EAGER, PORT, SETTINGS))


@pytest.mark.slow
def test_a_gan_in_graph_mode(tmp_path: Path, tf1_python: str) -> None:
    check_gan(Pair(tmp_path, GRAPH, PORT, SETTINGS, tf1_python))


LSTM = """
import keras
import tensorflow as tf


def build():
    return keras.Sequential([keras.Input((3, 2)), keras.layers.LSTM(4)]), keras.optimizers.SGD(0.5)


def losses(model, x):
    return {"error": tf.reduce_mean(tf.square(model(x, training=True) - 1))}
"""

LSTM_PORT = """
import torch


def build():
    model = torch.nn.LSTM(2, 4, batch_first=True)
    return model, torch.optim.SGD(model.parameters(), lr=0.5)


def forward(model, x):
    return model(x)[0][:, -1]


def losses(model, x):
    return {"error": (forward(model, x) - 1).square().mean()}
"""


def test_a_second_bias_that_learns_is_a_warning(tmp_path: Path) -> None:
    pair = Pair(tmp_path, LSTM, LSTM_PORT, "[inputs.x]\nshape = [5, 3, 2]")
    result = pair.compare()
    result.passes()
    assert "twice as fast" in result.warnings[0]
    frozen = pair.compare(
        ("    return model, ", "    model.bias_hh_l0.requires_grad_(False).zero_()\n    return model, ")
    )
    frozen.passes()
    assert not frozen.warnings
