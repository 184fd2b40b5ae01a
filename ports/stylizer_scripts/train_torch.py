"""A first draft of train_tf.py in PyTorch, with four mistakes."""

import glob
import random

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SIZE, BATCH, STEPS = 32, 4, 40000


def conv(cin, cout, size=3):
    return nn.Conv2d(cin, cout, size, padding=size // 2)


class Painter(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry = conv(3, 8, size=5)
        self.down = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 16, 3, stride=2))
        self.blocks = nn.ModuleList(nn.Sequential(conv(16, 16), nn.ReLU(), conv(16, 16)) for _ in range(2))
        self.up = conv(16, 8)
        self.out = nn.Sequential(conv(8, 3, size=5), nn.BatchNorm2d(3))

    def forward(self, photo):
        entry = F.relu(self.entry(photo))
        x = F.relu(self.down(entry))
        for block in self.blocks:
            x = x + block(x)
        x = F.relu(self.up(F.interpolate(x, scale_factor=2)))
        return self.out(x + entry)


class VGG(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.conv3 = conv(3, 8), conv(8, 12), conv(12, 16)

    def forward(self, image):
        first = F.relu(self.conv1(image - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)))
        second = F.relu(self.conv2(F.max_pool2d(first, 2)))
        return first, second, F.relu(self.conv3(F.max_pool2d(second, 2)))


def initialise(module):
    if isinstance(module, nn.Conv2d):
        nn.init.normal_(module.weight, std=0.05)
        nn.init.zeros_(module.bias)


def pretrained():
    arrays, state = np.load("vgg.npz"), {}
    for name in ("conv1", "conv2", "conv3"):
        state[f"{name}.weight"] = torch.from_numpy(arrays[f"{name}_kernel"]).permute(3, 2, 0, 1)
        state[f"{name}.bias"] = torch.from_numpy(arrays[f"{name}_bias"])
    return state


def gram(features):
    rows = features.flatten(2)
    return rows @ rows.transpose(1, 2) / rows.shape[2]


def read(path):
    image = cv2.imread(path)
    top, left = (image.shape[0] - SIZE) // 2, (image.shape[1] - SIZE) // 2
    return torch.from_numpy(image[top : top + SIZE, left : left + SIZE]).permute(2, 0, 1) / 255


def batch(folder):
    return torch.stack([read(path) for path in random.choices(sorted(glob.glob(f"{folder}/*.png")), k=BATCH)])


model = nn.ModuleDict({"painter": Painter(), "vgg": VGG().requires_grad_(False)})
model.vgg.load_state_dict(pretrained())
model.apply(initialise)
optimizer = torch.optim.SGD(model.painter.parameters(), lr=1e-6, momentum=0.9)

for step in range(STEPS):
    photo, painting = batch("photos"), batch("paintings")
    painted, of_photo, of_painting = model.vgg(model.painter(photo)), model.vgg(photo), model.vgg(painting)
    content = F.mse_loss(painted[2], of_photo[2])
    style = F.mse_loss(gram(painted[1]), gram(of_painting[1]), reduction="sum")
    optimizer.zero_grad()
    (content + 10 * style).backward()
    optimizer.step()
    if step % 1000 == 0:
        print(step, content.item(), style.item())
        torch.save(model.painter.state_dict(), "painter.pt")
