"""One computation in several spellings, each of which can be the reference or the port."""

from types import ModuleType

import torch
from forward.forward_kit import Net

import portproof

LEARNING = "architecture,weights,forward,losses,gradients"


def spelling(function, **parts):
    """A builder. A part is a weight's shape, or a function that makes a layer."""

    def build():
        made = {name: part() if callable(part) else torch.randn(part) * 0.3 for name, part in parts.items()}
        return Net(function, **made)

    return build


def side(build, **functions):
    def losses(model, **batch):
        return {"fit": (model(*batch.values()) - 0.5).square().mean()}

    module = ModuleType("side")
    vars(module).update({"build": build, "losses": losses, **functions})
    return module


def compare(reference, port, inputs, checks=LEARNING, **options):
    reference, port = (each if isinstance(each, ModuleType | Net) else side(each) for each in (reference, port))
    return portproof.compare(reference, port, inputs, checks=checks, **options)
