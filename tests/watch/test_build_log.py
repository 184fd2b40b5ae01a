"""The log of writes, on each way that people set a weight."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from portproof.observe.events.build import watching
from portproof.observe.events.writes import Provenance

ARRAY = np.arange(12, dtype=np.float32).reshape(3, 4)


def assign(layer):
    layer.weight.data = torch.from_numpy(ARRAY.copy())


def replace(layer):
    layer.weight = nn.Parameter(torch.tensor(ARRAY.T).t().contiguous())


def through_numpy(layer):
    layer.weight.detach().numpy()[:] = ARRAY


def by_rows(layer):
    for index, row in enumerate(ARRAY):
        layer.weight.data[index] = torch.from_numpy(row)


def state_dict(layer):
    layer.load_state_dict({"weight": torch.tensor(ARRAY)}, strict=False)


def state_dict_assigned(layer):
    layer.load_state_dict({"weight": torch.tensor(ARRAY)}, strict=False, assign=True)


@pytest.mark.parametrize("load", [assign, replace, through_numpy, by_rows, state_dict, state_dict_assigned])
def test_a_load_is_seen_and_survives_casts_and_copies(load):
    with watching() as log:
        layer = nn.Linear(4, 3)
        load(layer)
        if load is not through_numpy:
            layer = copy.deepcopy(layer.double())
            layer.weight.data[0].zero_()
    assert log.loaded(layer.weight)
    assert log.origin(layer.bias) == Provenance.RANDOM


@pytest.mark.parametrize(
    "initialise",
    [
        lambda layer: nn.init.trunc_normal_(layer.weight),
        lambda layer: nn.init.orthogonal_(layer.weight),
        lambda layer: layer.weight.data.normal_(),
        lambda layer: layer.reset_parameters(),
        lambda layer: [nn.init.xavier_uniform_(part) for part in layer.weight.data.chunk(3)],
        lambda layer: setattr(layer.weight, "data", 0.1 * torch.randn_like(layer.weight)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(3, 4))),
    ],
)
def test_an_initialiser_after_a_load_is_seen_with_its_line(initialise):
    with watching() as log:
        layer = nn.Linear(4, 3)
        state_dict(layer)
        initialise(layer)
    history = log.history(layer.weight)
    assert history[-1].origin == Provenance.RANDOM
    assert history[-1].places[0].line == initialise.__code__.co_firstlineno
    assert "load_state_dict" in [write.action for write in history]


def test_unwritten_memory_and_literals():
    with watching() as log:
        made = [torch.empty(3), torch.Tensor(3, 2), torch.tensor(1.5), torch.ones(2) * 3]
    assert [log.origin(tensor) for tensor in made] == [Provenance.EMPTY] * 2 + [Provenance.CONSTANT] * 2


def test_a_loose_load_lists_what_it_missed(tmp_path):
    torch.save({"module.weight": torch.ones(3, 4), "bias": torch.ones(3)}, tmp_path / "saved.pt")
    with watching() as log:
        layer = nn.Linear(4, 3)
        layer.load_state_dict(torch.load(tmp_path / "saved.pt"), strict=False)
    (load,) = log.state_loads
    assert (load.landed, load.missed, load.unexpected[0].key) == (1, ("weight",), "module.weight")
    assert [entry.memory.read for entry in log.checkpoints[0].entries] == [False, True]


def test_the_watch_changes_no_value_and_leaves_nothing_behind():
    before = torch.load, nn.Module.load_state_dict
    torch.manual_seed(0)
    plain = nn.LSTM(3, 4)
    torch.manual_seed(0)
    with watching():
        watched = nn.LSTM(3, 4)
    assert all(torch.equal(a, b) for a, b in zip(plain.parameters(), watched.parameters(), strict=True))
    assert (torch.load, nn.Module.load_state_dict) == before
