"""Habits of TensorFlow 1's research code, from the reference's source to the verdict."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import pytest

import portproof

pytestmark = pytest.mark.slow
SETTINGS = "[inputs.x]\nshape = [4, 3]"
COUNTED = """
    import tensorflow as tf

    MADE = {}
    WORDS = {}
    is_read = False

    class Layer:
        count = 0

    def dense(x, width):
        MADE["dense"] = MADE.get("dense", 0) + 1
        Layer.count += 1
        kernel = tf.get_variable("dense_%d/kernel" % MADE["dense"], [x.shape[1], width])
        return tf.tanh(tf.matmul(x, kernel) + tf.get_variable("bias%d" % Layer.count, [width]))

    def build():
        global is_read
        if not is_read:
            WORDS.update(up=1, down=2)
            is_read = True
        return lambda x: dense(dense(x, 5), len(WORDS)), tf.train.GradientDescentOptimizer(0.1)

    def losses(model, x):
        return {"size": tf.reduce_mean(model(x) ** 2)}
"""
STACK = """
    import torch
    from torch import nn

    def build():
        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2), nn.Tanh())
        return model, torch.optim.SGD(model.parameters(), 0.1)

    def losses(model, x):
        return {"size": model(x).square().mean()}
"""
EAGER = """
    import tensorflow as tf
    tf.enable_eager_execution()

    def build():
        return tf.keras.layers.Dense(6), tf.keras.optimizers.SGD(0.1)

    def forward(model, x):
        y = model(tf.concat([tf.sin(x * rate) for rate in tf.linspace(1.0, 2.0, 2)], 1))
        return y, tf.maximum(0.5, tf.nn.relu(y) / tf.nn.relu(y))

    def losses(model, x):
        return {"size": tf.reduce_mean(forward(model, x)[0] ** 2)}
"""
BOUNDED = """
    import torch

    def build():
        model = torch.nn.Linear(6, 6)
        return model, torch.optim.SGD(model.parameters(), 0.1)

    def forward(model, x):
        y = model(torch.cat([x.sin(), (2 * x).sin()], 1))
        return y, torch.BOUND(torch.tensor(0.5), y.relu() / y.relu())

    def losses(model, x):
        return {"size": forward(model, x)[0].square().mean()}
"""


def test_layers_numbered_by_a_global_counter(make_folder: Callable[..., Path], tf1_python: str) -> None:
    folder = make_folder({"reference.py": COUNTED, "port.py": STACK, "port.toml": SETTINGS})
    report = portproof.compare(folder, reference_python=tf1_python)
    assert report.verdict == "pass", str(report)
    assert report.coverage["reference_weights"] == 4


def test_eager_code_that_relies_on_a_maximum_to_hide_nan(make_folder: Callable[..., Path], tf115_python: str) -> None:
    folder = make_folder({"reference.py": EAGER, "port.py": BOUNDED.replace("BOUND", "maximum"), "port.toml": SETTINGS})
    report = portproof.compare(folder, reference_python=tf115_python)
    (finding,) = [each for each in report.findings if each.severity == "error"]
    assert finding.cause == "non-finite" and "torch.fmax" in finding.fix, str(report)
    assert "torch.maximum" in finding.where[0].source

    (folder / "port.py").write_text((folder / "port.py").read_text().replace("maximum", "fmax"))
    report = portproof.compare(folder, reference_python=tf115_python)
    assert report.verdict == "pass", str(report)
