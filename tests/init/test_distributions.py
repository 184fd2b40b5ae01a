"""The test of starting distributions: quiet on equal ones of every size, and its advice matches real Keras."""

import keras
import numpy as np
import pytest
import torch
from torch import nn

from portproof.checks.init.distribution import Draw, differ, matching_call


@pytest.mark.parametrize("size", [1, 2, 5, 16, 40, 500, 20_000])
@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_two_draws_from_one_distribution_never_differ(draw, size):
    torch.manual_seed(0)
    trials = 20 if size > 500 else 200
    assert not any(differ(Draw.of(draw(size)), Draw.of(draw(size)), True) for _ in range(trials))


def test_500_cells_show_a_deviation_that_is_off_by_a_third():
    torch.manual_seed(0)
    assert sum(differ(Draw.of(torch.randn(500)), Draw.of(torch.randn(500) * 2 / 3), True) for _ in range(20)) > 17


@pytest.mark.parametrize(
    ("initialiser", "call"),
    [
        ("glorot_uniform", "xavier_uniform_"),
        ("he_normal", "kaiming_normal_"),
        ("orthogonal", "orthogonal_"),
        ("random_uniform", "uniform_(layer.weight, -0.05, 0.05)"),
        ("truncated_normal", "trunc_normal_"),
        ("random_normal", "init.normal_"),
        ("ones", "ones_"),
    ],
)
def test_the_default_differs_from_keras_and_the_advice_does_not(initialiser, call):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    reference = Draw.of(torch.from_numpy(np.array(keras.initializers.get(initialiser)((48, 64)))))
    layer = nn.Linear(48, 64)
    assert differ(reference, Draw.of(layer.weight), True)
    advice = matching_call(reference, (64, 48), "layer.weight")
    assert call in advice
    exec(advice, {"nn": nn, "layer": layer})
    assert not differ(reference, Draw.of(layer.weight), True)
