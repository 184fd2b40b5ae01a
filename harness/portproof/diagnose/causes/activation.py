"""activation: another one, one too many or one too few. They are told apart by what they do to a grid of numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from portproof.diagnose import ways
from portproof.diagnose.grafting import Difference, Part
from portproof.ir.code import number
from portproof.ir.node import Node
from portproof.ir.replay import Replay, ReplayError
from portproof.ir.vocabulary import VIEWS, number_in
from portproof.mapping.diagnosis import Diagnosis, Graft

_GRID = torch.linspace(-9.1, 9.3, 93, dtype=torch.float64)


@dataclass(frozen=True)
class Activation:
    function: Callable[[torch.Tensor], torch.Tensor]
    code: str  # with {0} for the tensor
    module: str = ""

    def __str__(self) -> str:
        return self.code.format("x")


NONE = Activation(lambda x: x, "{0}")
KNOWN = (
    NONE,
    *(
        Activation(getattr(F, name.lower()), f"F.{name.lower()}({{0}})", f"nn.{name}()")
        for name in [
            "ReLU",
            "ReLU6",
            "ELU",
            "SELU",
            "GELU",
            "SiLU",
            "Mish",
            "Softplus",
            "Softsign",
            "Hardsigmoid",
            "Hardswish",
            "LogSigmoid",
        ]
    ),
    Activation(
        lambda x: F.gelu(x, approximate="tanh"), 'F.gelu({0}, approximate="tanh")', 'nn.GELU(approximate="tanh")'
    ),
    Activation(lambda x: x * torch.sigmoid(1.702 * x), "F.silu(1.702 * {0}) / 1.702"),
    Activation(torch.sigmoid, "torch.sigmoid({0})", "nn.Sigmoid()"),
    Activation(torch.tanh, "torch.tanh({0})", "nn.Tanh()"),
    Activation(lambda x: (0.2 * x + 0.5).clamp(0, 1), "(0.2 * {0} + 0.5).clamp(0, 1)"),
    Activation(lambda x: x * (0.2 * x + 0.5).clamp(0, 1), "F.hardswish(1.2 * {0}) / 1.2"),
    Activation(torch.exp, "torch.exp({0})"),
    Activation(torch.abs, "torch.abs({0})"),
    Activation(torch.square, "torch.square({0})"),
)


def explain(difference: Difference) -> Diagnosis | None:
    ours, theirs = difference.ours, difference.theirs
    problem = "The activation differs from the reference's in {layers}."
    if not difference.has_same_inputs or len(ours.inputs) != 1:
        return None
    if not (_is_pointwise(ours) and _is_pointwise(theirs)):
        kinds = {node.kind for part in (ours, theirs) for node in part.steps}
        is_squashed = "softmax" in kinds and kinds <= {"softmax", "elementwise"} and ours.signature != theirs.signature
        return Diagnosis("activation", problem) if is_squashed else None
    used, wanted, steps, site = recognise(ours), recognise(theirs), ours.steps, difference.site
    # ReLU6 is a ReLU and a clamp, so that a ReLU in its place looks like a clamp left out.
    for node in (site.reader, site.node) if used is NONE and wanted else ():
        if node and node.kind == "elementwise" and len(node.inputs) == 1 and node.index >= 0:
            beside = recognise(Part(ours.side, [node], [node.inputs[0]], node))
            first, second = (wanted, beside) if node is site.reader else (beside, wanted)
            if first and second and (both := _known(second.function(first.function(_GRID)))) in KNOWN:
                used, wanted, steps = beside, both, [node]
                break
    does = ["applies no activation" if each is NONE else str(each or "") for each in (used, wanted)]
    found = Diagnosis("activation", problem, "", does[0], does[1], tuple(steps), group=f"{used} {wanted}")
    if wanted is NONE:
        problem = "There is an activation in {layers} that the reference lacks."
        return replace(found, problem=problem, fix="Remove it.", extra=does[0], ways=ways.removed(ours.steps))
    if used is NONE:
        found = replace(found, problem="The reference's activation is missing at {layers}.", missing=does[1])
    if wanted is None:
        return found
    if used is NONE:
        own = ways.inserted(site.node, site.reader, wanted.code, wanted.module)
    else:
        is_one_call = len({node.origin.number for node in steps}) == 1
        own = ways.replaced(steps[-1], wanted.code, wanted.module) if is_one_call else {}
    graft = Graft(site.node, site.reader, theirs.inputs[0], difference.layout, wanted.code)
    return replace(found, fix=f"{'Apply' if used is NONE else 'Use'} {wanted}.", ways=own, graft=graft)


def _is_pointwise(part: Part) -> bool:
    return len(part.inputs) == 1 and all(
        node.kind in ("elementwise", "custom") or node.op in VIEWS for node in part.dynamic
    )


def recognise(part: Part) -> Activation | None:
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
    return _known(values) if values.shape == _GRID.shape else None


def _known(values: torch.Tensor) -> Activation | None:
    slope, top, floor = float(values[0] / _GRID[0]), float(values[-1]), float(values[0])
    alpha, ends = round(-floor, 3), f"{number(floor)}, {number(top)}"
    fitted = (
        Activation(
            lambda x: F.leaky_relu(x, slope), f"F.leaky_relu({{0}}, {number(slope)})", f"nn.LeakyReLU({number(slope)})"
        ),
        Activation(lambda x: x.clamp(max=top), f"{{0}}.clamp(max={number(top)})"),
        Activation(lambda x: x.clamp(min=floor), f"{{0}}.clamp(min={number(floor)})"),
        Activation(lambda x: x.clamp(floor, top), f"{{0}}.clamp({ends})", f"nn.Hardtanh({ends})"),
        Activation(lambda x: F.elu(x, alpha), f"F.elu({{0}}, {number(alpha)})", f"nn.ELU({number(alpha)})"),
    )
    return next((each for each in (*KNOWN, *fitted) if torch.allclose(each.function(_GRID), values, atol=1e-6)), None)
