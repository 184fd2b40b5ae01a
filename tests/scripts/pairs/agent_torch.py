import torch
from parts import as_in_keras
from torch import nn

model = as_in_keras(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)))
optimizer, state, memory = torch.optim.SGD(model.parameters(), 0.01), torch.zeros(3), []
for step in range(10000):
    with torch.no_grad():
        action = int((model(state[None])[0] + torch.randn(2)).argmax())
    memory.append((state, state[:2].sin()))
    state = state + 0.2 * (action - 0.5) + 0.1 * torch.randn(3)
    if step >= 16:
        states, rewards = map(torch.stack, zip(*(memory[at] for at in torch.randint(step, (8,))), strict=True))
        optimizer.zero_grad()
        (model(states) - rewards).square().mean().backward()
        optimizer.step()
