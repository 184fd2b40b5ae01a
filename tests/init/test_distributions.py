"""The test of starting distributions: quiet on equal ones of every size, and its advice matches real Keras."""

import re

import keras
import numpy as np
import pytest
import torch
from torch import nn

import portproof
from portproof.checks.init.distribution import Draw, differ
from portproof.checks.init.initialisers import described, matching_call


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


@pytest.mark.parametrize("shape", [(4, 128), (3, 5), (8, 3, 3, 3), (10, 512), (64, 48)])
def test_keras_default_is_never_taken_for_another(shape):
    """With few outputs, Xavier's deviation is within a per cent of Kaiming's."""
    torch.manual_seed(0)
    draws = [Draw.of(nn.init.xavier_uniform_(torch.empty(shape))) for _ in range(100)]
    assert sum("xavier_uniform_" in matching_call(draw, shape, "w") for draw in draws) >= 98
    assert not any("normal" in described(draw, shape) for draw in draws)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 6, batch_first=True)
        self.blocks = nn.Sequential(*(nn.Conv1d(size, 64, 1, bias=size == 6) for size in (6, 64, 64)))
        self.heads = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 2))

    def forward(self, x):
        return self.heads(self.blocks(self.lstm(x)[0].transpose(1, 2))[..., -1])


@pytest.mark.slow
def test_the_fixes_run_as_printed_and_leave_no_warning():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    convolutions = [layers.Conv1D(64, 1, use_bias=first) for first in (True, False, False)]
    heads = [layers.Lambda(lambda x: x[:, -1]), layers.Dense(48, kernel_initializer="he_normal"), layers.Dense(2)]
    reference = keras.Sequential([keras.Input((3, 8)), layers.LSTM(6, return_sequences=True), *convolutions, *heads])

    def warnings(*fixes):
        def build():
            model = Tagger()
            for fix in fixes:
                exec(fix.partition("\n")[2], {"nn": nn, "model": model})
            return model

        report = portproof.compare(reference, build, (2, 3, 8), checks="architecture,weights,init")
        return [finding for finding in report.findings if finding.check == "init"]

    found = warnings()
    assert [re.findall(r"in (\d \w+) layer", each.message) for each in found] == [
        ["1 LSTM"],
        ["3 Conv1d"],
        ["2 Linear"],
    ]
    assert all(each.message.startswith(f"{len(each.port)} tensors") for each in found)
    assert "kaiming_normal_(model.heads[0].weight)" in found[2].fix
    fixes = [each.fix for each in found]
    assert not warnings(*fixes)
    (other_gate,) = warnings(fixes[0].replace("chunk(4)[1]", "chunk(4)[0]"), *fixes[1:])
    assert other_gate.port == ("lstm.bias_ih_l0",)
