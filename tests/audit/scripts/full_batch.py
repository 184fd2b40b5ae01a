"""L-BFGS with a closure, then fixed labels with noisy inputs: nothing here is stale."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(24, 5)
y = (x[:, 0] > 0).long()
model = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 2))
model(x)
solver = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2)


def closure():
    solver.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    return loss


for _ in range(3):
    solver.step(closure)

optimizer = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(100):
    optimizer.zero_grad()
    F.cross_entropy(model(x + 0.2 * torch.randn_like(x)), y).backward()
    optimizer.step()
