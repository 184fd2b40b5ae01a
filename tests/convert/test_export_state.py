"""`export` of the moving averages, and of the optimizer's state."""

import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import portproof

X, Y = (np.random.default_rng(size).normal(size=(6, size)).astype(np.float32) for size in (4, 3))
LOOSE = {"rtol": 1e-3, "atol": 1e-5}


def trained(optimizer, steps=5):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(5, activation="tanh"), keras.layers.Dense(3)])
    model.compile(optimizer, "mse", run_eagerly=True)
    for _ in range(steps):
        model.train_on_batch(X, Y)
    return model


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def test_the_averages_take_the_place_of_the_weights(tmp_path):
    model = trained(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.9))
    raw = model.get_weights()[0]
    assert portproof.export(model, tmp_path / "w.pt", port=network(), inputs=X, averaged=True)
    np.testing.assert_array_equal(model.get_weights()[0], raw)
    model.optimizer.finalize_variable_values(model.trainable_variables)
    assert not np.allclose(model.get_weights()[0], raw, **LOOSE)
    np.testing.assert_array_equal(torch.load(tmp_path / "w.pt")["0.weight"].T, model.get_weights()[0])


def test_no_averages_is_an_error(tmp_path):
    report = portproof.export(
        trained(keras.optimizers.SGD(), 0), tmp_path / "w.pt", port=network(), inputs=X, averaged=True
    )
    assert "no moving averages" in report.problem


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda: keras.optimizers.Adam(0.01), lambda weights: torch.optim.Adam(weights, 0.01, eps=1e-7)),
        (lambda: keras.optimizers.SGD(0.1, 0.9), lambda weights: torch.optim.SGD(weights, 0.1, 0.9)),
    ],
    ids=["adam", "momentum"],
)
def test_a_run_is_resumed_in_pytorch(tmp_path, theirs, ours):
    model, draft = trained(theirs()), network()
    files = {"output": tmp_path / "w.pt", "optimizer": tmp_path / "optimizer.pt"}
    assert portproof.export(model, port=(draft, ours(draft.parameters())), inputs=X, **files)
    resumed = network()
    optimizer = ours(resumed.parameters())
    resumed.load_state_dict(torch.load(files["output"]))
    optimizer.load_state_dict(torch.load(files["optimizer"]))
    for _ in range(3):
        model.train_on_batch(X, Y)
        optimizer.zero_grad()
        nn.functional.mse_loss(resumed(torch.tensor(X)), torch.tensor(Y)).backward()
        optimizer.step()
    np.testing.assert_allclose(resumed[0].weight.detach().T, model.get_weights()[0], **LOOSE)


def test_another_optimizer_gets_no_file(tmp_path):
    draft = network()
    port = draft, torch.optim.Adam(draft.parameters(), 0.01, betas=(0.5, 0.999))
    model = trained(keras.optimizers.Adam(0.01))
    report = portproof.export(model, tmp_path / "w.pt", port=port, inputs=X, optimizer=tmp_path / "o.pt")
    assert "next step differs" in report.problem
    assert not list(tmp_path.iterdir())


GRAPH = """
import tensorflow as tf


def build():
    return lambda x: tf.layers.dense(x, 3, name="out", reuse=tf.AUTO_REUSE), tf.train.AdamOptimizer(0.01)


def losses(model, x):
    return tf.reduce_mean(tf.square(model(x) - 1))


if __name__ == "__main__":
    model, optimizer = build()
    with tf.control_dependencies([optimizer.minimize(losses(model, tf.random_normal((6, 4))))]):
        train = tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables())
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(7):
            session.run(train)
        tf.train.Saver().save(session, "saved/model")
"""


@pytest.mark.slow
def test_both_come_from_a_tensorflow_1_checkpoint(make_folder, tf115_python):
    port = "import torch\ndef build():\n    m = torch.nn.Linear(4, 3)\n"
    port += "    return m, torch.optim.Adam(m.parameters(), 0.01)"
    settings = '[reference]\ncheckpoint = "saved"\n[inputs.x]\nshape = [6, 4]'
    folder = make_folder({"reference.py": GRAPH, "port.py": port, "port.toml": settings})
    subprocess.run([tf115_python, "reference.py"], cwd=folder, check=True, capture_output=True)
    assert portproof.export(folder, folder / "raw.pt", optimizer=folder / "o.pt", reference_python=tf115_python)
    assert portproof.export(folder, folder / "mean.pt", averaged=True, reference_python=tf115_python)
    assert torch.load(folder / "o.pt")["state"][0]["step"] == 7
    stored = tf.train.load_variable(str(folder / "saved"), "out/kernel/ExponentialMovingAverage")
    np.testing.assert_array_equal(torch.load(folder / "mean.pt")["weight"].T, stored)
