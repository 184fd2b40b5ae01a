import torch
import torch.nn.functional as F
from parts import network, pictures
from torch.utils.data import DataLoader

model = network()
loader = DataLoader(pictures(), batch_size=8, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
for _ in range(100):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
    scheduler.step()
    model.eval()
    with torch.no_grad():
        print([(model(x).argmax(1) == y).sum() for x, y in DataLoader(pictures("held_"), batch_size=4)])
