"""Activations, told apart by what they do to a grid of numbers and not by how they are spelt."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from portproof.diagnose.grafting import Part
from portproof.ir.code import number
from portproof.ir.node import Node
from portproof.ir.replay import Replay, ReplayError
from portproof.ir.vocabulary import number_in
from portproof.mapping.cells import VIEWS

_GRID = torch.linspace(-9.1, 9.3, 93, dtype=torch.float64)
KNOWN: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "x": lambda x: x,
    "F.relu(x)": F.relu,
    "F.relu6(x)": F.relu6,
    "F.elu(x)": F.elu,
    "F.selu(x)": F.selu,
    "F.gelu(x)": F.gelu,
    'F.gelu(x, approximate="tanh")': lambda x: F.gelu(x, approximate="tanh"),
    "x * torch.sigmoid(1.702 * x)": lambda x: x * torch.sigmoid(1.702 * x),
    "F.silu(x)": F.silu,
    "F.mish(x)": F.mish,
    "torch.sigmoid(x)": torch.sigmoid,
    "torch.tanh(x)": torch.tanh,
    "F.softplus(x)": F.softplus,
    "F.softsign(x)": F.softsign,
    "F.hardsigmoid(x)": F.hardsigmoid,
    "(0.2 * x + 0.5).clamp(0, 1)": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "F.hardswish(x)": F.hardswish,
    "x * (0.2 * x + 0.5).clamp(0, 1)": lambda x: x * (0.2 * x + 0.5).clamp(0, 1),
    "F.logsigmoid(x)": F.logsigmoid,
    "torch.exp(x)": torch.exp,
    "x.abs()": torch.abs,
    "x.square()": torch.square,
}


def is_pointwise(part: Part) -> bool:
    return len(part.inputs) == 1 and all(
        node.kind in ("elementwise", "custom") or node.op in VIEWS for node in part.dynamic
    )


def recognise(part: Part) -> str | None:
    """PyTorch code for a pointwise function, if it is a usual one."""
    alias = torch.ops.aten.alias.default
    patches = {
        node: Node(node.side, "alias", "move", (), True, alias, {"self": node.inputs[0]})
        for node in part.nodes
        if node.op in VIEWS
    }
    replay = Replay(lambda node: _GRID if node in part.inputs else None, patches, torch.float64)
    for constant in (item for node in part.nodes for item in node.inputs if number_in(item) is not None):
        replay.values[constant] = constant.value.reshape(-1)[0]
    try:
        values = replay.value(part.result)
    except ReplayError:
        return None
    if values.shape != _GRID.shape:
        return None
    slope, top, floor = float(values[0] / _GRID[0]), float(values[-1]), float(values[0])
    fitted = {
        f"F.leaky_relu(x, {number(slope)})": lambda x: F.leaky_relu(x, slope),
        f"x.clamp(max={number(top)})": lambda x: x.clamp(max=top),
        f"x.clamp(min={number(floor)})": lambda x: x.clamp(min=floor),
        f"x.clamp({number(floor)}, {number(top)})": lambda x: x.clamp(floor, top),
        f"F.elu(x, {number(round(-floor, 3))})": lambda x: F.elu(x, round(-floor, 3)),
    }
    return next(
        (code for code, known in (KNOWN | fitted).items() if torch.allclose(known(_GRID), values, atol=1e-6)), None
    )
