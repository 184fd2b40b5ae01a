"""Two optimizers, constant targets, fixed noise for samples, and a moving average of the generator."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 16)), nn.LeakyReLU(0.2), nn.Linear(16, 1))
average = copy.deepcopy(generator)
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-3)
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-3)
ones, zeros, fixed_noise = torch.ones(16, 1), torch.zeros(16, 1), torch.randn(16, 4)

for step in range(100):
    real = 0.3 * torch.randn(16, 2) + 1
    fake = generator(torch.randn(16, 4))
    critic.zero_grad()
    F.binary_cross_entropy_with_logits(critic(real), ones).backward()
    F.binary_cross_entropy_with_logits(critic(fake.detach()), zeros).backward()
    critic_optimizer.step()

    generator.zero_grad()
    F.binary_cross_entropy_with_logits(critic(fake), ones).backward()
    generator_optimizer.step()
    with torch.no_grad():
        for kept, current in zip(average.parameters(), generator.parameters(), strict=True):
            kept.lerp_(current, 0.1)
        if step % 5 == 0:
            print(generator(fixed_noise).mean(), average(fixed_noise).mean())
