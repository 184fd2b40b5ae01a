"""Regression written by hand, with gradient accumulation, mixed precision and a gradient scaler."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(5, 5) for _ in range(2)])
        self.out = nn.Parameter(0.3 * torch.randn(5, 1))
        self.never_used = nn.Linear(2, 2)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x @ self.out


torch.manual_seed(0)
inputs = torch.randn(400, 5)
targets = inputs.sum(1)
model = torch.compile(Net())
optimizer = torch.optim.Adam(model.parameters(), 0.03)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)

for index in range(200):
    rows = torch.randint(400, (8,))
    with torch.autocast("cpu", dtype=torch.float16):
        error = model(inputs[rows]).squeeze(1) - targets[rows]
    scaler.scale(error.square().mean() / 2).backward()
    if index % 2:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
