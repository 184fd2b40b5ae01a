"""SpikingJelly's neurons, over four time steps."""

import torch
import torch.nn.functional as F
from spikingjelly.activation_based import functional, neuron
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), neuron.IFNode(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.05)

for _ in range(100):
    x = 2 * torch.randn(16, 4)
    rates = sum(model(x) for _ in range(4)) / 4
    optimizer.zero_grad()
    F.cross_entropy(rates, (x[:, 0] > 0).long()).backward()
    optimizer.step()
    functional.reset_net(model)
