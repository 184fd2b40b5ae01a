"""The test of starting distributions: quiet on equal ones of every size, and its advice matches real Keras."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from torch import nn

import portproof
from portproof.checks.init.distribution import StartingValues, gap
from portproof.checks.init.initialisers import described, matching_call, result_of
from portproof_shared.probes import abridged, unabridged

PAGE = Path(__file__).resolve().parents[2] / "docs" / "initialisation.md"
# Keras's shapes, by what the manual calls them.
SHAPES = {
    "any kernel": [(48, 64), (3, 3, 16, 32), (5, 5, 64, 1)],
    "a dense or convolution kernel": [(48, 64), (200, 24), (3, 3, 16, 32)],
    "a depthwise kernel": [(5, 5, 64, 1)],
    "a bias": [(40,)],
}
RECIPES = re.findall(r"^\| `(\w+\(.*?\))`.*? \| (.*?) \| `(nn\.init.*)` \|$", PAGE.read_text(), re.MULTILINE)


def differ(reference, port):
    return gap(StartingValues.of(reference), StartingValues.of(port), True) > 1


def from_keras(initialiser, shape):
    """In PyTorch's layout."""
    keras.utils.set_random_seed(0)
    value = torch.from_numpy(np.array(eval(initialiser, vars(keras.initializers))(shape)))
    return value.t() if len(shape) < 3 else value.permute((2, 3, 0, 1) if shape[-1] == 1 else (3, 2, 0, 1))


@pytest.mark.parametrize("size", [1, 2, 5, 16, 40, 500, 20_000])
@pytest.mark.parametrize("sample", [torch.rand, torch.randn])
def test_two_samples_of_one_distribution_never_differ(sample, size):
    torch.manual_seed(0)
    assert not any(differ(sample(size), sample(size)) for _ in range(20 if size > 500 else 200))


@pytest.mark.parametrize(("size", "factor"), [(500, 2 / 3), (13, 1 / 20), (13, 20), (4, 1e-3), (2, 1e-4), (20, 0.1)])
def test_the_fewer_the_elements_the_larger_the_difference_that_shows(size, factor):
    torch.manual_seed(0)
    assert sum(differ(torch.randn(size), torch.randn(size) * factor) for _ in range(20)) > 16


def test_a_few_scales_that_start_near_zero_differ_from_those_near_one():
    torch.manual_seed(0)
    assert differ(1 + 0.02 * torch.randn(8), 0.02 * torch.randn(8))


@pytest.mark.parametrize(("initialiser", "kernels", "recipe"), RECIPES)
def test_the_manuals_recipe_and_the_advice_match_keras_and_another_start_does_not(initialiser, kernels, recipe):
    assert len(RECIPES) == 8
    torch.manual_seed(0)
    for shape in SHAPES[kernels]:
        reference = from_keras(initialiser, shape)
        assert differ(reference, torch.rand(reference.shape) * 0.4 - 0.1)
        assert not differ(reference, eval(recipe, {"nn": nn, "w": torch.empty(reference.shape)}))
        advice = matching_call(StartingValues.of(reference), tuple(reference.shape))
        assert advice.partition("(")[0] == recipe.partition("(")[0]
        assert gap(StartingValues.of(reference), result_of(advice, tuple(reference.shape)), True) <= 1, advice


@pytest.mark.parametrize("initialiser", ["Identity(0.5)", "RandomNormal(1, 0.02)", "Constant(0.1)", "HeUniform()"])
def test_the_advice_for_other_initialisers_matches_keras(initialiser):
    reference = StartingValues.of(from_keras(initialiser, (48, 48)))
    assert gap(reference, result_of(matching_call(reference, (48, 48)), (48, 48)), False) <= 1


def test_an_orthogonal_kernel_with_another_gain_differs():
    assert differ(from_keras("Orthogonal(0.01)", (4, 2)), nn.init.orthogonal_(torch.empty(2, 4)))


@pytest.mark.parametrize("shape", [(300, 1200), (1200, 300), (3, 3, 128, 128)])
def test_an_abridged_weight_keeps_its_distribution(shape):
    value = from_keras("Orthogonal(2.0)", shape)
    as_keras = (value.T if len(shape) == 2 else value.permute(2, 3, 1, 0)).numpy()
    assert abridged(as_keras).size <= 2**16
    assert not differ(value, torch.from_numpy(unabridged(abridged(as_keras), shape)).movedim(-1, 0))


@pytest.mark.parametrize("shape", [(4, 128), (3, 5), (8, 3, 3, 3), (10, 512), (64, 48)])
def test_keras_default_is_never_taken_for_another(shape):
    """With few outputs, Xavier's deviation is within a per cent of Kaiming's."""
    torch.manual_seed(0)
    samples = [StartingValues.of(nn.init.xavier_uniform_(torch.empty(shape))) for _ in range(100)]
    assert sum("xavier_uniform_" in matching_call(each, shape) for each in samples) >= 98
    assert not any("normal" in described(each, shape) for each in samples)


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
