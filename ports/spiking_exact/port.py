"""The exact spiking conversion: bipolar (ST-BIF) neurons, with the image and the biases given at the first step."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

STEPS = 16
LEVELS = 4


class Neuron(nn.Module):
    """Fires +1 or -1 until its count of spikes is the level that its total input rounds to."""

    def __init__(self):
        super().__init__()
        self.threshold = nn.Parameter(torch.ones(()))
        self.membrane = 0.5
        self.count = 0

    def clear(self):
        self.membrane, self.count = 0.5, 0

    def forward(self, current):
        size = self.threshold / LEVELS
        membrane = self.membrane + current / size
        up = (membrane >= 1) & (self.count < LEVELS)
        down = (membrane < 0) & (self.count > 0)
        spike = up.float() - down.float()
        self.membrane = membrane - spike
        self.count = self.count + spike
        return spike * size


class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 3, padding=1)
        self.conv2 = nn.Conv2d(6, 8, 3, padding=1)
        self.hidden = nn.Linear(8 * 3 * 3, 16)
        self.readout = nn.Linear(16, 4)
        self.act1, self.act2, self.act3 = Neuron(), Neuron(), Neuron()

    def step(self, x, first):
        x = self.act1(F.conv2d(x, self.conv1.weight, self.conv1.bias if first else None, padding=1))
        x = F.avg_pool2d(x, 2)
        x = self.act2(F.conv2d(x, self.conv2.weight, self.conv2.bias if first else None, padding=1))
        x = F.avg_pool2d(x, 2).permute(0, 2, 3, 1).flatten(1)
        x = self.act3(F.linear(x, self.hidden.weight, self.hidden.bias if first else None))
        return F.linear(x, self.readout.weight, self.readout.bias if first else None)

    def forward(self, image):
        total = self.step(image, first=True)
        for _ in range(1, STEPS):
            total = total + self.step(torch.zeros_like(image), first=False)
        return total


def build():
    model = Spiking()
    state = {}
    for name, array in np.load("trained.npz").items():
        if name.endswith("kernel"):
            array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        state[name.replace("kernel", "weight")] = torch.tensor(array)
    model.load_state_dict(state)
    return model


def reset(model):
    for neuron in (model.act1, model.act2, model.act3):
        neuron.clear()
