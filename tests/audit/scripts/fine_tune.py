"""A checkpoint, a frozen backbone left in evaluation mode, and a head initialised anew on purpose."""

import io

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh())
        self.head = nn.Linear(12, 2)

    def forward(self, x):
        return self.head(self.backbone(x))


torch.manual_seed(0)
file = io.BytesIO()
torch.save(nn.DataParallel(Net()).state_dict(), file)
file.seek(0)

model = Net()
saved = torch.load(file)
state = {key.removeprefix("module."): value for key, value in saved.items()}
model.load_state_dict(state, strict=False)
model.head.reset_parameters()
model.backbone.requires_grad_(False).eval()
optimizer = torch.optim.AdamW(model.parameters(), 0.1)

for _ in range(100):
    x = torch.randn(32, 6)
    F.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
    optimizer.step()
    for parameter in model.parameters():
        parameter.grad = None
