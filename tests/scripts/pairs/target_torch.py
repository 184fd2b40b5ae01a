import copy

import numpy as np
import torch
from parts import as_in_keras
from torch import nn

model = as_in_keras(nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2)))
target = copy.deepcopy(model)
optimizer, rows = torch.optim.SGD(model.parameters(), 0.01), torch.tensor(np.load("tokens.npy")) / 10
for step in range(1, 10000):
    batch = torch.randint(23, (8,))
    guess = model(rows[batch])
    with torch.no_grad():
        goal = 1 + 0.9 * target(rows[batch + 1]).amax(1, keepdim=True)
    optimizer.zero_grad()
    (guess - goal).square().mean().backward()
    optimizer.step()
    if step % 10 == 0:
        target.load_state_dict(model.state_dict())
