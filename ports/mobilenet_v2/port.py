"""A faithful port of Keras's MobileNetV2: its padding, its batch norms, its initialisers and its training."""

import torch
import torch.nn.functional as F
from torch import nn

# Expansion, width, repeats, and the first repeat's stride.
STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


class ConvNorm(nn.Module):
    def __init__(self, cin, cout, kernel=1, stride=1, groups=1):
        super().__init__()
        self.conv = nn.Conv2d(cin, cout, kernel, stride, kernel // 2 if stride == 1 else 0, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(cout, eps=1e-3, momentum=1e-3)

    def forward(self, x):
        if self.conv.stride != (1, 1):
            # On an even size, TensorFlow's SAME pads only after.
            x = F.pad(x, (x.shape[3] % 2, 1, x.shape[2] % 2, 1))
        return self.norm(self.conv(x))


class InvertedResidual(nn.Module):
    def __init__(self, cin, cout, stride, expansion):
        super().__init__()
        wide = cin * expansion
        self.expand = nn.Sequential(ConvNorm(cin, wide), nn.ReLU6()) if expansion > 1 else nn.Identity()
        self.depthwise = ConvNorm(wide, wide, 3, stride, groups=wide)
        self.project = ConvNorm(wide, cout)
        self.has_skip = stride == 1 and cin == cout

    def forward(self, x):
        y = self.project(F.relu6(self.depthwise(self.expand(x))))
        return x + y if self.has_skip else y


class MobileNetV2(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.stem = ConvNorm(3, 32, 3, stride=2)
        self.blocks = nn.Sequential()
        cin = 32
        for expansion, width, repeats, stride in STAGES:
            for repeat in range(repeats):
                self.blocks.append(InvertedResidual(cin, width, 1 if repeat else stride, expansion))
                cin = width
        self.top = ConvNorm(cin, 1280)
        self.classifier = nn.Linear(1280, classes)

    def forward(self, image):
        x = self.blocks(F.relu6(self.stem(image)))
        return self.classifier(F.relu6(self.top(x)).mean((2, 3)))


def initialise(module):
    if isinstance(module, (nn.Conv2d, nn.Linear)):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def build():
    model = MobileNetV2().apply(initialise)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def losses(model, image, label):
    return {"cross_entropy": F.cross_entropy(model(image), label)}
