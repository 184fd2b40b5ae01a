"""From a seed to a port's folder."""

from __future__ import annotations

import random
from dataclasses import dataclass
from pathlib import Path

from pairs import blocks
from pairs.draft import Draft, Fault
from pairs.training import BATCH, training

_REFERENCE = """\
import keras
from keras import layers
{model}

def build():
    x = inputs = keras.Input({input})
    {body}
    model = Model(inputs, x)
    {compile}return model
"""
_PORT = """\
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

KEPT = {{}}
{norm}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        {modules}

    def forward(self, x):
        {forward}


def build():
    model = Net()
    {build}
"""
_NORM = """

class Norm(nn.Module):
    def __init__(self, width, eps, unbiased):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.eps, self.unbiased = eps, unbiased

    def forward(self, x):
        variance = x.var(-1, keepdim=True, unbiased=self.unbiased)
        return (x - x.mean(-1, keepdim=True)) / (variance + self.eps).sqrt() * self.gain + self.shift
"""


@dataclass(frozen=True)
class Pair:
    seed: int
    fault: Fault | None
    files: dict[str, str]

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            (folder / name).write_text(text)
        return folder


def generate(seed: int, faulty: bool | None = None) -> Pair:
    """Unless told, odd seeds have a fault. With or without it, a seed has the same reference."""
    draft = Draft(seed)
    files = _write(draft)
    if not (seed % 2 if faulty is None else faulty):
        return Pair(seed, None, files)
    # Each kind of fault is as likely as another, however many places it could go.
    chooser = random.Random(f"fault {seed}")
    fault = chooser.choice(list(dict.fromkeys(draft.sites)))
    site = chooser.choice([index for index, other in enumerate(draft.sites) if other == fault])
    return Pair(seed, fault, _write(Draft(seed, site)))


def _write(d: Draft) -> dict[str, str]:
    keras_input, toml, choices = _start(d)
    blocks.plain(d)
    for _ in range(d.pick(1, 2, 3)):
        d.pick(*choices)(d)
    blocks.to_features(d)

    learns = training(d) if d.chance(0.6) else None
    outputs, penalised = learns.outputs if learns else 5, bool(learns) and d.chance(0.3)
    d.keras(f"Dense({outputs}{', kernel_regularizer=keras.regularizers.L2(0.01)' if penalised else ''})")
    d.modules.append(f"self.head = nn.Linear({d.width}, {outputs})")
    d.torch(f"return self.head({'x.detach()' if learns and d.fault('features detached', 'gradient') else 'x'})")

    compiling, build, functions = "", ["return model"], ""
    if learns:
        compiling = f"model.compile(keras.optimizers.{learns.keras_optimizer}, keras.losses.{learns.keras_loss})\n    "
        toml += f"\n[targets.y]\n{learns.target}\n"
        scheduler = "" if learns.port_scheduler == "None" else f", {learns.port_scheduler}"
        build = [
            f"optimizer = torch.optim.{learns.port_optimizer}",
            *learns.port_setup,
            f"return model, optimizer{scheduler}",
        ]
        if d.fault("head frozen", "trainable"):
            build.insert(0, "model.head.requires_grad_(False)")
        terms = f'"fit": {learns.port_loss}'
        if penalised and not d.fault("penalty left out", "loss-missing"):
            terms += ', "penalty": 0.01 * model.head.weight.square().sum()'
        functions = f"\n\ndef losses(model, x, y):\n    out = model(x)\n    return {{{terms}}}\n"
        if learns.port_step:
            taken = f"model, optimizer, {'scheduler, ' if scheduler else ''}x, y"
            functions += f"\n\ndef step({taken}):\n    " + "\n    ".join(learns.port_step) + "\n"

    d.random.shuffle(d.modules)
    port = _PORT.format(
        norm=_NORM if any("= Norm(" in line for line in d.modules) else "",
        modules="\n        ".join(d.modules),
        forward="\n        ".join(d.forward),
        build="\n    ".join(build),
    )
    model = learns.keras_class if learns else "\nModel = keras.Model\n"
    reference = _REFERENCE.format(model=model, input=keras_input, body="\n    ".join(d.reference), compile=compiling)
    return {"reference.py": reference, "port.py": port + functions, "port.toml": toml}


def _start(d: Draft) -> tuple[str, str, tuple]:
    """The arguments of keras.Input, [inputs.x], and the blocks that suit it."""
    family = d.pick("image", "image", "image", "vector", "sequence", "tokens")
    d.is_image = family == "image"
    d.size = (d.pick(8, 11, 12, 16), d.pick(8, 10, 13)) if d.is_image else () if family == "vector" else (d.pick(5, 7),)
    d.width = 3 if d.is_image else 10
    if family == "tokens":
        d.keras(f"Embedding(20, {d.width})")
        d.torch(f"x = {d.module(f'nn.Embedding(20, {d.width})')}(x)")
        toml = f'[inputs.x]\nshape = {[BATCH, *d.size]}\ndtype = "int32"\nrange = [0, 20]\n'
        return f'{d.size}, dtype="int32"', toml, blocks.ON_SEQUENCES
    choices = blocks.ON_IMAGES if d.is_image else blocks.ON_SEQUENCES if d.size else blocks.ON_VECTORS
    return str((*d.size, d.width)), f"[inputs.x]\nshape = {[BATCH, *d.size, d.width]}\n", choices
