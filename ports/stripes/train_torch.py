import stripes
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

images, labels = map(torch.from_numpy, stripes.load())
batches = DataLoader(TensorDataset(images.permute(0, 3, 1, 2), labels), batch_size=16, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(1, 6, 3, stride=2, padding=1),
    nn.LeakyReLU(),
    nn.Flatten(),
    nn.Linear(96, 8),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
halving = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
for _ in range(10):
    for image, label in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(image), label).backward()
        optimizer.step()
        halving.step()
torch.save(model.state_dict(), "stripes.pt")
