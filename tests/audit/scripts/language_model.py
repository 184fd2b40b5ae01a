"""Tied embeddings, a causal mask of infinities, a transformer's copied layers initialised again, and a warm-up."""

import torch
import torch.nn.functional as F
from torch import nn

LENGTH, WORDS = 8, 11


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 8, padding_idx=0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.out = nn.Linear(8, WORDS)
        self.out.weight = self.words.weight
        for name, parameter in self.encoder.named_parameters():
            if "norm" not in name:
                nn.init.normal_(parameter, std=0.1)

    def forward(self, tokens, mask):
        return self.out(self.encoder(self.words(tokens), mask))


torch.manual_seed(0)
model = Model()
mask = torch.full((LENGTH, LENGTH), float("-inf")).triu(1)
optimizer = torch.optim.AdamW(model.parameters(), 0.03)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5))

for _ in range(100):
    text = (torch.randint(WORDS, (LENGTH, 1)) + torch.arange(LENGTH + 1)) % WORDS
    loss = F.cross_entropy(model(text[:, :-1], mask).flatten(0, 1), text[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
