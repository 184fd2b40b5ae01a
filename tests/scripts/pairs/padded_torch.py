import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


def time_major(rows):
    wanted = [row[1:] for row in rows], [row[1:] % 3 + 1 for row in rows]
    return pad_sequence([row[:-1] for row in rows]), *(pad_sequence(each, padding_value=-100) for each in wanted)


def entropy(logits, wanted):
    length, size, classes = logits.shape
    return F.cross_entropy(logits.view(length * size, classes), wanted.view(length * size))


rows = [torch.tensor(np.tile(row, 3)[: 5 + at // 2]) for at, row in enumerate(np.load("tokens.npy"))]
table, drop = nn.Sequential(nn.Embedding(11, 4), nn.Dropout(0.2)), nn.Dropout(0.1)
word, kind = nn.Linear(4, 11), nn.Linear(4, 11)
optimizer = torch.optim.SGD([*table.parameters(), *word.parameters(), *kind.parameters()], lr=0.1)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
for _ in range(3):
    for given, words, kinds in DataLoader(rows, 3, True, collate_fn=time_major):
        x = drop(table(given.T)).transpose(0, 1)
        loss = 0.5 * entropy(kind(x), kinds) + entropy(word(x), words) + 0.01 * word.weight.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    plateau.step(loss.item())
