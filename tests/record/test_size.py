"""What would not fit in memory is refused, with what to reduce."""

import pytest
import torch
from forward.forward_kit import assert_passes, compare, stack
from keras import layers
from torch import nn

import portproof

SHAPE = (2, 1000)


@pytest.fixture
def room_for_a_million_weights(monkeypatch):
    monkeypatch.setenv("PORTPROOF_MEMORY_GB", "1.015")


def test_a_port_is_refused_before_its_weights_are_filled():
    def huge():
        return nn.Sequential(*(nn.Linear(20_000, 20_000, bias=False) for _ in range(10_000)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PORTPROOF_MEMORY_GB", "4")
        report = compare(lambda: nn.Linear(1000, 2), huge, SHAPE)
    assert report.exit_status == 2
    assert "The port has at least 400,000,000 weights, past the limit of 201,326,592" in report.problem
    assert "fewer or narrower layers" in report.problem


def test_layers_that_are_thrown_away_do_not_count(room_for_a_million_weights):
    def last_of_many():
        for _ in range(4):
            nn.Linear(1000, 400)
        return nn.Linear(1000, 2)

    assert_passes(compare(lambda: nn.Linear(1000, 2), last_of_many, SHAPE))


def test_a_reference_is_refused(room_for_a_million_weights):
    report = compare(stack(SHAPE, layers.Dense(1100)), nn.Linear(1000, 2), SHAPE)
    assert report.exit_status == 2 and "The reference has at least 1,101,100 weights" in report.problem


def test_too_many_values_ask_for_a_smaller_batch(room_for_a_million_weights):
    assert_passes(compare(nn.Linear(1000, 600), nn.Linear(1000, 600), SHAPE))
    report = compare(nn.Linear(1000, 500), nn.Linear(1000, 500), (1000, 1000))
    assert report.exit_status == 2 and "Reduce the batch size" in report.problem


def test_training_that_would_not_fit_is_incomplete(room_for_a_million_weights):
    def trained():
        model = nn.Linear(1000, 500)
        return model, torch.optim.SGD(model.parameters(), 0.01)

    reference = stack(SHAPE, layers.Dense(500))
    reference.compile("sgd", "mse")
    report = portproof.compare(reference, trained, SHAPE, targets=(2, 500), checks="forward,updates")
    assert (report.checks["forward"], report.checks["updates"]) == ("pass", "incomplete")
    assert "past the limit" in report.reasons["updates"]


def test_a_setting_that_is_no_number(monkeypatch):
    monkeypatch.setenv("PORTPROOF_MEMORY_GB", "lots")
    assert "set it to a number of gigabytes" in compare(nn.Linear(1000, 2), nn.Linear(1000, 2), SHAPE).problem
