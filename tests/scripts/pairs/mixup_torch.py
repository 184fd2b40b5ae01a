import numpy as np
import torch
import torch.nn.functional as F
from parts import as_in_keras
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

data = np.load("pictures.npz")
samples = TensorDataset(torch.tensor(data["x"]).permute(0, 3, 1, 2) / 255, torch.tensor(data["y"]))
model = as_in_keras(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 3)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(100):
    for x, y in DataLoader(samples, 8, shuffle=True):
        share, order, hot = np.random.rand(), torch.randperm(8), F.one_hot(y, 3).float()
        logits = model(share * x + (1 - share) * x[order])
        loss = F.cross_entropy(logits, share * hot + (1 - share) * hot[order])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
