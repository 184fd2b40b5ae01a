"""Each mistake of a set-up comes with an edit of the source, which a fresh run proves."""

import pytest
import torch
from torch import nn

import portproof

SOURCE = """
import copy
import torch
from torch import nn

def initialise(module):
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        self.blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(2)))
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](self.body(x)).tanh()) * self.gain

def build():
    model = Net()
    model.apply(initialise)
    saved = torch.load("body.pt")
    model.body.load_state_dict(saved)
    return model
"""
APPLY, LOAD = "    model.apply(initialise)\n", "    model.body.load_state_dict(saved)\n"
LOOP = "    for module in model.modules():\n        initialise(module)\n"
BLOCKS = "        self.blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(2)))\n"
COPIES = "        self.blocks = nn.Sequential(*(copy.deepcopy(block) for _ in range(2)))\n"
MISTAKES = {
    "initialised last": ("init-after-load", [(APPLY, ""), (LOAD, LOAD + APPLY)], "model.apply"),
    "in a loop": ("init-after-load", [(APPLY, ""), (LOAD, LOAD + LOOP)], "+    model.body.load"),
    "loaded by the constructor": (
        "init-after-load",
        [(LOAD, ""), (BLOCKS, BLOCKS + '        self.body.load_state_dict(torch.load("body.pt"))\n')],
        "[model.blocks]",
    ),
    "a prefix too few": ("load-skipped", [(LOAD, "    model.load_state_dict(saved, strict=False)\n")], '"body." + key'),
    "a prefix too many": (
        "load-skipped",
        [("(saved)", '({"module." + key: saved[key] for key in saved}, strict=False)')],
        'removeprefix("module.")',
    ),
    "transposed": (
        "weights-differ",
        [(LOAD, '    saved["0.weight"] = saved["0.weight"].t().clone()\n' + LOAD)],
        "permute",
    ),
    "copies": (
        "init-cloned",
        [(APPLY, ""), (BLOCKS, "        block = nn.Linear(8, 8).apply(initialise)\n" + COPIES)],
        "-  ",
    ),
    "unwritten": ("uninitialised", [("torch.ones(8)", "torch.empty(8).clamp(2, 2)")], "ones_"),
    "another start": ("init-distribution", [("zeros_(module.bias)", "ones_(module.bias)")], "zeros_(module.bias)"),
    "the default start": ("init-distribution", [(APPLY, "")], "zeros_"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_edit_mends_it(make_folder, name):
    (cause, edits, written), port = MISTAKES[name], SOURCE
    for old, new in edits:
        port = port.replace(old, new)
    folder = make_folder({"reference.py": SOURCE, "port.py": port, "port.toml": "[inputs.x]\nshape = [4, 8]"})
    torch.save(nn.Sequential(nn.Linear(8, 8)).state_dict(), folder / "body.pt")
    report = portproof.compare(folder, checks="architecture,weights,init", strict=True)
    found = [finding for finding in report.findings if finding.check == "init"]
    assert [finding.cause for finding in found] == [cause] and written in found[0].diff, str(report)
