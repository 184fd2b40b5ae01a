"""One quantised network with norms, a merge and max pooling, against many ways to write its spiking form."""

import pytest

SHARED = """
import torch
import torch.nn.functional as F
from torch import nn

T = 12


class Layers(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4))
        self.branch = nn.Conv2d(4, 3, 1)
        self.head = nn.Linear(7, 5)
        self.first, self.second = activation(), activation()
"""
REFERENCE = """
from shared import *


class Floor(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.floor()

    @staticmethod
    def backward(context, gradient):
        return gradient


class QCFS(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.tensor([1.2]))

    def forward(self, x):
        return torch.clamp(Floor.apply(x / self.up * 4 + 0.5) / 4, 0, 1) * self.up


def build():
    return Layers(QCFS)


def forward(model, x):
    x = model.first(model.stem(x))
    x = torch.cat([x, model.second(model.branch(x))], 1)
    return model.head(x.mean((2, 3))).softmax(1)
"""
PORT = """
from shared import *


class Neuron(nn.Module):
    "Integrates every step, then fires; time is the first axis."

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.tensor([1.2]))

    def forward(self, currents):
        size = self.up * T / 4
        membrane = currents.sum(0) + size / 2
        spikes = torch.zeros_like(currents)
        for t in range(4):
            spikes[t] = (membrane >= size).float()
            membrane = membrane - spikes[t] * size
        return spikes * size


class Bipolar(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.tensor([1.2]))

    def forward(self, current, membrane, count):
        membrane = membrane + current / (self.up / 4)
        spike = ((membrane >= 1) & (count < 4)).float() - ((membrane < 0) & (count > 0)).float()
        return spike * self.up / 4, membrane - spike, count + spike


def each_step(layer, x):
    return layer(x.flatten(0, 1)).unflatten(0, (T, -1))


def build():
    return Layers(Neuron)


def forward(model, x):
    x = model.first(each_step(model.stem, x.expand(T, *x.shape)))
    x = torch.cat([x, model.second(each_step(model.branch, x))], 2)
    return model.head(x.mean((3, 4))).mean(0).softmax(1)
"""
FILES = {
    "shared.py": SHARED,
    "reference.py": REFERENCE,
    "port.py": PORT,
    "port.toml": '[inputs.x]\nshape = [3, 2, 6, 12]\n[time]\nsteps = 12\nreduce = "mean"\n',
}
BODY = PORT[PORT.index("    x = model.first(each") :]
HANDED_STATE = """
    current, total = model.stem(x), 0
    first = second = (torch.tensor(0.5), torch.tensor(0.0))
    for t in range(T):
        x, *first = model.first(current * (t == 0), *first)
        y, *second = model.second(F.conv2d(x, model.branch.weight, model.branch.bias / T), *second)
        total = total + torch.cat([x, y], 1)
    return model.head(total.mean((2, 3))).softmax(1)
"""
SPELLINGS = {
    "time as an axis": [],
    "the stem runs once": [("each_step(model.stem, x.expand(T, *x.shape))", "torch.stack([model.stem(x)] * T)")],
    "one mean over time and space": [("x.mean((3, 4))).mean(0)", "x.mean((0, 3, 4)))")],
    "steps written into a tensor": [
        (
            "    return model.head(x.mean((3, 4))).mean(0).softmax(1)",
            "    out = torch.zeros(T, x.shape[1], 5)\n    for t in range(T):\n"
            "        out[t] = model.head(x[t].mean((2, 3)))\n    return (out.sum(0) / T).softmax(1)",
        )
    ],
    "state handed from step to step": [
        (BODY, HANDED_STATE),
        ("Layers(Neuron)", "Layers(Bipolar)"),
        ('"mean"', '"sum"'),
    ],
    "the threshold as a plain number": [
        (
            "self.up = nn.Parameter(torch.tensor([1.2]))\n\n    def forward(self, currents",
            "self.up = 1.2\n\n    def forward(self, currents",
        )
    ],
    "the threshold stored per level": [
        ("[1.2]))\n\n    def forward(self, currents", "[0.3]))\n\n    def forward(self, currents"),
        ("self.up * T / 4", "self.up * T"),
    ],
}
FAULTS = {
    "activation": [("currents.sum(0) + size / 2", "currents.sum(0)")],
    "scale": [(".mean(0).softmax(1)", ".sum(0).softmax(1)")],
    "wiring": [
        ("[x, model.second(each_step(model.branch, x))], 2", "[model.second(each_step(model.branch, x)), x], 2")
    ],
    "layer-order": [(".mean(0).softmax(1)", ".softmax(2).mean(0)")],
}


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_right_spelling_passes(edited, spelling):
    report = edited(FILES, *SPELLINGS[spelling])
    assert report.verdict == "pass", str(report)


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_with_time_as_an_axis(edited, cause):
    report = edited(FILES, *FAULTS[cause])
    assert [finding.cause for finding in report.findings if finding.severity == "error"] == [cause], str(report)


def test_max_pooling_of_spikes_must_act_on_the_totals(edited):
    pooled = ("    return model.head(x.mean((2, 3)))", "    return model.head(F.max_pool2d(x, 2).mean((2, 3)))")
    stepwise = [*SPELLINGS["state handed from step to step"], pooled]
    on_totals = ("total.mean((2, 3))", "F.max_pool2d(total, 2).mean((2, 3))")
    assert edited(FILES, *stepwise, on_totals).verdict == "pass"
    report = edited(FILES, *stepwise, ("total + torch.cat([x, y], 1)", "total + F.max_pool2d(torch.cat([x, y], 1), 2)"))
    assert [finding.cause for finding in report.findings if finding.severity == "error"] == ["pooling"], str(report)
