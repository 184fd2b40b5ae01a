"""The real optimizers' rules are recognised, and the recipe for each is run against TensorFlow."""

from __future__ import annotations

import keras
import pytest
import tensorflow as tf
import tf_keras
import torch

from portproof.checks.updates.recipes import OptimizerRecipe
from portproof.checks.updates.rules import TOLERANCE, Response
from portproof.checks.updates.stub import Stub
from portproof_shared.training_probes import NOTHING_AROUND, stub_rates
from portproof_worker.training_optimizers import StubWeight, settings, stub_moves

K3, K2, LEGACY, TF1 = keras.optimizers, tf_keras.optimizers, tf_keras.optimizers.legacy, tf.compat.v1.train
FALLING = stub_rates([0.01, 0.001])
TENSORFLOW = {
    "k3-sgd": (lambda: K3.SGD(momentum=0.9, nesterov=True, weight_decay=0.01), "TensorFlowSGD"),
    "k3-adam": (lambda: K3.Adam(amsgrad=True), "TensorFlowAdam"),
    "k3-adamw": (K3.AdamW, "TensorFlowAdamW"),
    "k3-rmsprop": (K3.RMSprop, "TensorFlowRMSprop"),
    "k3-rmsprop-momentum": (lambda: K3.RMSprop(momentum=0.5, centered=True), "TensorFlowRMSprop"),
    "k3-adagrad": (K3.Adagrad, "torch.optim.Adagrad"),
    "k3-adadelta": (K3.Adadelta, "torch.optim.Adadelta"),
    "k3-nadam": (K3.Nadam, "torch.optim.NAdam"),
    "k2-adamw": (K2.AdamW, "TensorFlowAdamW"),
    "legacy-sgd": (lambda: LEGACY.SGD(momentum=0.9, decay=0.1), "TensorFlowSGD"),
    "legacy-rmsprop": (LEGACY.RMSprop, "torch.optim.RMSprop"),
    "legacy-nadam": (LEGACY.Nadam, "torch.optim.NAdam"),
    "tf1-momentum": (lambda: TF1.MomentumOptimizer(0.1, 0.9), "torch.optim.SGD"),
    "tf1-momentum-sparse": (lambda: TF1.MomentumOptimizer(0.1, 0.9), "TensorFlowSGD"),
    "tf1-adam": (TF1.AdamOptimizer, "TensorFlowAdam"),
    "tf1-rmsprop": (lambda: TF1.RMSPropOptimizer(0.1, epsilon=1e-3), "TensorFlowRMSprop"),
    "tf1-adagrad": (lambda: TF1.AdagradOptimizer(0.1), "torch.optim.Adagrad"),
}


@pytest.mark.parametrize("name", TENSORFLOW)
def test_the_recipe_moves_the_weights_as_tensorflow_does(name):
    make, callee = TENSORFLOW[name]
    optimizer, weight = make(), StubWeight("kernel", False, name.endswith("sparse"), True)
    moves = stub_moves(optimizer, weight, FALLING, NOTHING_AROUND)
    response = Response(type(optimizer).__name__, settings(optimizer), NOTHING_AROUND, FALLING, moves)
    recipe = OptimizerRecipe.exact(response.rule, 0.01)
    assert recipe.callee == callee
    assert response.gap(recipe.response(FALLING).moves) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.1}, {"family": "SGD", "dampening": 0.1}),
        ("Adam", {"weight_decay": 1e-6}, {"family": "Adam", "l2": 1e-6, "decay": 0}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}, {"l2": 0, "decay": 0.1}),
        ("SparseAdam", {}, {"eps_at": "uncorrected", "skips_rows": True}),
        ("Adagrad", {"lr_decay": 0.1}, {"family": "Adagrad", "lr_decay": 0.1}),
        ("Adamax", {}, {"family": "Adamax"}),
        ("RAdam", {}, None),
    ],
)
def test_pytorchs_optimizers_are_recognised(kind, given, expected):
    optimizer = getattr(torch.optim, kind)([torch.nn.Parameter(torch.zeros(3))], lr=0.01, **given)
    rule = Stub(optimizer, optimizer.param_groups[0], kind == "SparseAdam").response(FALLING, NOTHING_AROUND).rule
    assert (rule and {field: getattr(rule, field) for field in expected}) == expected
