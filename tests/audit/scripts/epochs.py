"""A multi-step spiking network on data stored class by class, with a schedule in steps and a test loop."""

import torch
import torch.nn.functional as F
from spikingjelly.activation_based import functional, neuron
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 12
EACH = 16

torch.manual_seed(0)
labels = torch.arange(3).repeat_interleave(EACH)
data = 3 * F.one_hot(labels, 4)[:, None] + torch.randn(3 * EACH, 5, 4)
train = DataLoader(TensorDataset(data, labels), 8, shuffle=True)
test = DataLoader(TensorDataset(data, labels), 16)
model = nn.Sequential(nn.Linear(4, 16), neuron.IFNode(step_mode="m"), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), 0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(train))

for epoch in range(EPOCHS):
    for x, y in train:
        optimizer.zero_grad()
        F.cross_entropy(model(x.transpose(0, 1)).mean(0), y).backward()
        optimizer.step()
        functional.reset_net(model)  # after training
        scheduler.step()
    functional.reset_net(model)
    with torch.no_grad():
        correct = 0
        for x, y in test:
            correct += (model(x.transpose(0, 1)).mean(0).argmax(1) == y).sum()
            functional.reset_net(model)
    functional.reset_net(model)
    print(epoch, correct)
