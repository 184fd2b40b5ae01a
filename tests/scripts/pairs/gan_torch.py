import numpy as np
import torch
from parts import as_in_keras
from torch import nn

generator = as_in_keras(nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 6)))
critic = as_in_keras(nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1)))
first, second = torch.optim.SGD(generator.parameters(), 0.01), torch.optim.SGD(critic.parameters(), 0.02)
rows = torch.tensor(np.load("tokens.npy")) / 10
for _ in range(100):
    for real in rows[torch.randperm(24)].split(8):
        fake = generator(torch.randn(8, 3))
        first.zero_grad()
        (-critic(fake).mean()).backward()
        first.step()
        score = critic(real.requires_grad_())
        penalty = torch.autograd.grad(score.sum(), real, create_graph=True)[0].square().mean()
        second.zero_grad()
        (critic(fake.detach()).mean() - score.mean() + 10 * penalty).backward()
        second.step()
