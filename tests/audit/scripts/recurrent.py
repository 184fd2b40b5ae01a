"""Sparse gradients, and state that is carried along one sequence on purpose."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
words, rnn, out = nn.Embedding(20, 6, sparse=True), nn.GRU(6, 12), nn.Linear(12, 20)
optimizer = torch.optim.SGD([*words.parameters(), *rnn.parameters(), *out.parameters()], 1.0)
text = (torch.arange(600).view(-1, 1) + torch.randint(7, (4,))) % 7

hidden = torch.zeros(1, 4, 12)
for start in range(0, 590, 5):
    outputs, hidden = rnn(words(text[start : start + 5]), hidden.detach())
    scores = F.log_softmax(out(outputs), dim=-1)
    optimizer.zero_grad()
    F.nll_loss(scores.flatten(0, 1), text[start + 1 : start + 6].flatten()).backward()
    optimizer.step()
