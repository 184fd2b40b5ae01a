"""The constants that a part scales and shifts by, in words."""

from __future__ import annotations

import torch

from portproof.diagnose.grafting import Part
from portproof.ir.code import number
from portproof.ir.node import Node
from portproof.ir.vocabulary import number_in


def _shown(values: torch.Tensor) -> str:
    numbers = [number(float(f"{value:.5g}")) for value in values.flatten().tolist()]
    return numbers[0] if len(set(numbers)) == 1 else f"({', '.join(numbers)})"


def formula(factor: torch.Tensor, offset: torch.Tensor, subject: str = "x") -> str:
    scaled = subject if _shown(factor) == "1" else f"{subject} * {_shown(factor)}"
    return scaled if _shown(offset) == "0" else f"{scaled} + {_shown(offset)}"


def constants(part: Part) -> list[Node]:
    """The operations with a constant in them, the last first."""
    scaling = part.having("mul", "div", "add", "sub", "rsub", "neg")
    static = part.side.graph.static
    varying = {node: [item for item in node.inputs if static.get(item) != frozenset()] for node in scaling}
    return [node for node in reversed(scaling) if len(varying[node]) == 1]


def constant_words(part: Part) -> str:
    verbs = {"mul": "multiplies by", "div": "divides by", "add": "adds", "sub": "subtracts"}
    found = [
        (verbs[node.op], number_in(node.arguments["other"])) for node in reversed(constants(part)) if node.op in verbs
    ]
    return (
        ", ".join(f"{verb} {'a constant' if value is None else number(value)}" for verb, value in found)
        or "does not scale"
    )
