"""argparse, a data loader, a scheduler, clipping and validation."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--rate", type=float, default=0.1)
args = parser.parse_args()

torch.manual_seed(0)
labels = torch.randint(3, (160,))
points = torch.randn(3, 6)[labels] + 0.3 * torch.randn(160, 6)
loader = DataLoader(TensorDataset(points, labels), 16, shuffle=True, num_workers=args.workers)
model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)).cuda()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=args.rate, momentum=0.9)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)

for _ in range(4):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        loss = criterion(model(x.to("cuda")), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    scheduler.step()
    model.eval()
    with torch.no_grad():
        print((model(points).argmax(1) == labels).float().mean().item())
