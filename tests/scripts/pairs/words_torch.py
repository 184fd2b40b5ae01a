import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

table, gru, head = nn.Embedding(11, 4), nn.GRU(4, 5), nn.Linear(5, 11)
optimizer = torch.optim.SGD([*table.parameters(), *gru.parameters(), *head.parameters()], lr=0.1)
for _ in range(5):
    for batch in torch.tensor(np.load("tokens.npy"))[torch.randperm(24)].split(8):
        logits = head(gru(table(batch[:, :-1]).transpose(0, 1))[0].transpose(0, 1))
        F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
