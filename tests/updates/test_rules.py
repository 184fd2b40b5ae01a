"""The model of update rules against the real optimizers, and the constructor that it suggests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import pytest
import tensorflow as tf
import tf_keras
import torch

from portproof.checks.updates.fitting import Response
from portproof.checks.updates.optimizers import StandIn
from portproof.checks.updates.rules import NOTHING_AROUND, TOLERANCE, Rule, gaps
from portproof.checks.updates.stock import Constructor
from portproof_shared.training_probes import GRADIENT_SIZES, rule_rates
from portproof_worker import training_optimizers

K3, K2, LEGACY, TF1 = keras.optimizers, tf_keras.optimizers, tf_keras.optimizers.legacy, tf.compat.v1.train
STEADY, FALLING = rule_rates([0.01]), rule_rates([0.01, 0.001])
ADAM = Rule("Adam", momentum=0.9, rho=0.999, eps=1e-7, eps_at="uncorrected")
RMSPROP = Rule("RMSprop", rho=0.9, eps=1e-7, eps_at="root")
NADAM = Rule("NAdam", momentum=0.9, rho=0.999, eps=1e-7, momentum_decay=1.0)

TENSORFLOW: dict[str, tuple[Callable[[], Any], Rule]] = {
    "k3-sgd": (lambda: K3.SGD(momentum=0.9), Rule("SGD", momentum=0.9, rate_in_velocity=True)),
    "k3-sgd-decay": (
        lambda: K3.SGD(momentum=0.9, nesterov=True, weight_decay=0.01),
        Rule("SGD", momentum=0.9, nesterov=True, decay=0.01, rate_in_velocity=True),
    ),
    "k3-adam": (lambda: K3.Adam(amsgrad=True), replace(ADAM, amsgrad=True)),
    "k3-adamw": (K3.AdamW, replace(ADAM, decay=0.004)),
    "k3-rmsprop": (K3.RMSprop, RMSPROP),
    "k3-rmsprop-momentum": (
        lambda: K3.RMSprop(momentum=0.5, centered=True),
        replace(RMSPROP, momentum=0.5, centered=True, rate_in_velocity=True),
    ),
    "k3-adagrad": (K3.Adagrad, Rule("Adagrad", eps=1e-7, accumulator=0.1)),
    "k3-adadelta": (K3.Adadelta, Rule("Adadelta", rho=0.95, eps=1e-7)),
    "k3-adamax": (K3.Adamax, Rule("Adamax", momentum=0.9, rho=0.999, eps=1e-7, eps_at="sum")),
    "k3-nadam": (K3.Nadam, NADAM),
    "k2-adamw": (K2.AdamW, replace(ADAM, decay=0.004)),
    "k2-rmsprop": (K2.RMSprop, RMSPROP),
    "k2-nadam": (K2.Nadam, NADAM),
    "legacy-sgd": (lambda: LEGACY.SGD(momentum=0.9, decay=0.1), Rule("SGD", momentum=0.9, rate_in_velocity=True)),
    "legacy-adam": (LEGACY.Adam, ADAM),
    "legacy-rmsprop": (LEGACY.RMSprop, replace(RMSPROP, eps_at="torch")),
    "legacy-nadam": (LEGACY.Nadam, replace(NADAM, momentum_decay=0.004)),
    "tf1-descent": (lambda: TF1.GradientDescentOptimizer(0.1), Rule("SGD")),
    "tf1-momentum": (lambda: TF1.MomentumOptimizer(0.1, 0.9), Rule("SGD", momentum=0.9)),
    "tf1-adam": (TF1.AdamOptimizer, replace(ADAM, eps=1e-8)),
    "tf1-rmsprop": (lambda: TF1.RMSPropOptimizer(0.1), replace(RMSPROP, eps=1e-10, accumulator=1.0, eps_at="torch")),
    "tf1-adagrad": (lambda: TF1.AdagradOptimizer(0.1), Rule("Adagrad", accumulator=0.1)),
    "tf1-adadelta": (TF1.AdadeltaOptimizer, Rule("Adadelta", rho=0.95, eps=1e-8)),
}


def of_tensorflow(optimizer: Any, rates: list[float]) -> Response:
    moves = training_optimizers.stand_in_moves(optimizer, True, rates, NOTHING_AROUND)
    return Response(type(optimizer).__name__, training_optimizers.settings(optimizer), NOTHING_AROUND, rates, moves)


def of_torch(
    make: Callable[..., torch.optim.Optimizer], rates: list[float], decay: float = 0, **given: Any
) -> Response:
    optimizer = make([torch.nn.Parameter(torch.zeros(3))], **given)
    return StandIn(optimizer, optimizer.param_groups[0]).response(rates, NOTHING_AROUND | {"decay": decay})


@pytest.mark.parametrize("name", TENSORFLOW)
def test_tensorflow_optimizers_are_identified_and_the_suggested_call_agrees(name: str) -> None:
    make, rule = TENSORFLOW[name]
    assert of_tensorflow(make(), FALLING).rule == rule

    call = Constructor.closest(rule, 0.01)
    ours = of_torch(getattr(torch.optim, call.kind), STEADY, call.decay_by_hand, **call.arguments)
    errors = gaps(of_tensorflow(make(), STEADY).moves, ours.moves)
    # Where epsilon goes, and where the squares start, no longer matter for large gradients.
    assert errors[[0, 3]][:, GRADIENT_SIZES >= 100].max() < TOLERANCE
    assert call.error(FALLING) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "given", "rule"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.1}, Rule("SGD", momentum=0.9, dampening=0.1)),
        ("Adam", {"weight_decay": 1e-6}, Rule("Adam", momentum=0.9, rho=0.999, eps=1e-8, l2=1e-6)),
        ("AdamW", {}, Rule("Adam", momentum=0.9, rho=0.999, eps=1e-8, decay=0.01)),
        ("SparseAdam", {}, replace(ADAM, eps=1e-8)),
        ("RMSprop", {"momentum": 0.9}, Rule("RMSprop", momentum=0.9, rho=0.99, eps=1e-8)),
        ("Adagrad", {"lr_decay": 0.1}, Rule("Adagrad", eps=1e-10, lr_decay=0.1)),
        ("Adamax", {}, Rule("Adamax", momentum=0.9, rho=0.999, eps=1e-8)),
        ("NAdam", {}, replace(NADAM, eps=1e-8, momentum_decay=0.004)),
        ("RAdam", {}, None),
    ],
)
def test_pytorch_optimizers_are_identified(kind: str, given: dict[str, Any], rule: Rule | None) -> None:
    assert of_torch(getattr(torch.optim, kind), FALLING, lr=0.01, **given).rule == rule


class Homemade(torch.optim.Optimizer):
    """Keras's RMSprop with a decay, and with settings under names that suggest nothing."""

    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in group["params"]:
                squares = self.state[p].setdefault("squares", torch.zeros_like(p)).lerp_(p.grad**2, 0.05)
                p.mul_(1 - group["lr"] * 0.02).sub_(group["lr"] * p.grad / (squares + 1e-5).sqrt())


def test_an_optimizer_of_the_users_own_is_fitted_from_its_moves() -> None:
    fitted = of_torch(Homemade, FALLING, lr=0.01).rule
    assert fitted == Rule("RMSprop", rho=0.95, eps=1e-5, decay=0.02, eps_at="root")
