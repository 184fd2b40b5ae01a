"""portproof.compare and portproof.assert_parity on live models."""

from __future__ import annotations

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import portproof

BATCH = np.random.RandomState(0).rand(4, 6)


def keras_model():
    layers = [keras.layers.Dense(5), keras.layers.BatchNormalization(), keras.layers.ReLU(), keras.layers.Dropout(0.5)]
    return keras.Sequential([keras.Input((6,)), *layers, keras.layers.Dense(3)])


def torch_model(eps=1e-3):
    norm = nn.BatchNorm1d(5, eps=eps, momentum=0.01)
    return nn.Sequential(nn.Linear(6, 5), norm, nn.ReLU(), nn.Dropout(0.5), nn.Linear(5, 3))


def test_live_models_come_back_as_they_were(private_cache):
    reference, port = keras_model(), torch_model().eval()
    reference.compile("adam", "mse")

    def state():
        return (
            [np.array(variable).tolist() for variable in (*reference.variables, *reference.optimizer.variables)],
            (reference.optimizer.built, port.training, [parameter.grad for parameter in port.parameters()]),
            {name: tensor.tolist() for name, tensor in port.state_dict().items()},
            (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            sorted(private_cache.rglob("*")),
        )

    before = state()
    with torch.no_grad():
        report = portproof.compare(reference, port, BATCH, targets=np.ones((4, 3)), checks="forward,updates,state")
    assert report.checks["forward"] in ("pass", "warn"), report
    assert state() == before


def test_tensorflows_own_random_stream_goes_on_where_it_was():
    reference, port = keras_model(), torch_model()
    tf.random.set_seed(1)
    expected = [float(tf.random.uniform([])) for _ in range(2)]
    tf.random.set_seed(1)
    drawn = [float(tf.random.uniform([]))]
    portproof.compare(reference, port, checks=["forward"])
    assert [*drawn, float(tf.random.uniform([]))] == expected


def test_assert_parity_raises_with_the_reports_text():
    assert portproof.assert_parity(keras_model, torch_model, (4, 6)).verdict == "pass"
    with pytest.raises(AssertionError, match=r"error\[norm-epsilon\]"):
        portproof.assert_parity(keras_model(), torch_model(eps=1e-5), tf.constant(BATCH, tf.float32))


def test_settings_are_those_of_port_toml():
    accept = {"accept": [{"cause": "norm-epsilon", "reason": "Known."}]}
    report = portproof.compare(torch_model(), torch_model(eps=1e-5), {"x": torch.rand(4, 6)}, settings=accept)
    assert report.verdict == "pass" and report.findings[0].accepted == "Known."


def test_what_cannot_run_is_a_report_and_never_a_pass():
    report = portproof.compare("no such folder")
    assert isinstance(report, portproof.Report) and report.exit_status == 2
    with pytest.raises(AssertionError, match="past the limit"):
        portproof.assert_parity(torch_model(), torch_model(), (2**20, 2**10))
    assert "no bfloat16" in portproof.compare(torch_model(), torch_model(), torch.ones(4, 6).bfloat16()).problem
    with pytest.raises(TypeError):
        portproof.compare(torch_model())
