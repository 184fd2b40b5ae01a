"""Whole networks, written as torchvision writes them and with PyTorch's defaults, from a draft to a pass."""

import shutil
from pathlib import Path

import pytest

from portproof.app import session
from portproof.project.options import Options
from portproof.project.project import Project

pytestmark = pytest.mark.slow

BLOCKS = """\
import torch
from torch import nn
from torchvision.ops import StochasticDepth


class ConvNormActivation(nn.Sequential):
    def __init__(self, cin, cout, kernel=3, stride=1, groups=1, norm_layer=nn.BatchNorm2d, activation=ACTIVATION):
        padding = (kernel - 1) // 2
        layers = [nn.Conv2d(cin, cout, kernel, stride, padding, groups=groups, bias=False), norm_layer(cout)]
        if activation is not None:
            layers.append(activation(inplace=True))
        super().__init__(*layers)


class SqueezeExcitation(nn.Module):
    def __init__(self, channels, squeezed):
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
        self.activation = nn.SiLU(inplace=True)

    def forward(self, x):
        return x * self.fc2(self.activation(self.fc1(x.mean((2, 3), keepdim=True)))).sigmoid()


class Block(nn.Module):
    def __init__(self, cin, cout, expand, kernel, stride, drop):
        super().__init__()
        wide = cin * expand
        layers = [ConvNormActivation(cin, wide, 1)] if expand != 1 else []
        layers.append(ConvNormActivation(wide, wide, kernel, stride, groups=wide))
        if GATED:
            layers.append(SqueezeExcitation(wide, max(1, cin // 4)))
        layers.append(ConvNormActivation(wide, cout, 1, activation=None))
        self.block = nn.Sequential(*layers)
        self.drop = StochasticDepth(drop, "row")
        self.has_skip = stride == 1 and cin == cout

    def forward(self, x):
        return x + self.drop(self.block(x)) if self.has_skip else self.block(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        width, blocks = STEM, []
        for expand, cout, count, kernel, stride in STAGES:
            for index in range(count):
                blocks.append(Block(width, cout, expand, kernel, 1 if index else stride, DROP * len(blocks) / 16))
                width = cout
        self.features = nn.Sequential(ConvNormActivation(3, STEM, stride=2), *blocks, ConvNormActivation(width, TOP, 1))
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(TOP, 10))

    def forward(self, x):
        return self.classifier(torch.flatten(nn.functional.adaptive_avg_pool2d(self.features(x), 1), 1))


def build():
    return Net()
"""
NETWORKS = {
    "MobileNetV2(alpha=0.35, ": """
ACTIVATION, GATED, DROP, STEM, TOP = nn.ReLU6, False, 0.0, 16, 1280
STAGES = [(1, 8, 1, 3, 1), (6, 8, 2, 3, 2), (6, 16, 3, 3, 2), (6, 24, 4, 3, 2), (6, 32, 3, 3, 1), (6, 56, 3, 3, 2)]
STAGES += [(6, 112, 1, 3, 1)]
""",
    "EfficientNetB0(": """
ACTIVATION, GATED, DROP, STEM, TOP = nn.SiLU, True, 0.2, 32, 1280
STAGES = [(1, 16, 1, 3, 1), (6, 24, 2, 3, 2), (6, 40, 2, 5, 2), (6, 80, 3, 3, 2), (6, 112, 3, 5, 1), (6, 192, 4, 5, 2)]
STAGES += [(6, 320, 1, 3, 1)]
""",
}


def repaired(folder):
    done = session.repair(Project.from_folder(folder), Options())
    print(done.draft.diff(context=0))
    assert done.report.verdict == "pass", str(done.report)
    return [line for line in done.draft.diff(context=0).splitlines() if line.startswith("+ ")]


@pytest.mark.parametrize("network", NETWORKS)
def test_a_torchvision_style_port_of_a_keras_application(network, tmp_path):
    arguments = "weights=None, input_shape=(64, 64, 3), classes=10, classifier_activation=None"
    reference = f"import keras\n\n\ndef build():\n    return keras.applications.{network}{arguments})\n"
    (tmp_path / "reference.py").write_text(reference)
    (tmp_path / "port.py").write_text(BLOCKS.replace("StochasticDepth\n", f"StochasticDepth\n{NETWORKS[network]}", 1))
    (tmp_path / "port.toml").write_text("[inputs.image]\nshape = [2, 64, 64, 3]\n")
    assert len(repaired(tmp_path)) < 25


@pytest.mark.parametrize("name", ["stylizer_draft", "torchvision_mobilenet_v2"])
def test_an_example_that_fails(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "ports" / name, tmp_path / name)
    assert len(repaired(folder)) < 25
