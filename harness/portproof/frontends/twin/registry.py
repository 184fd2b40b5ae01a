"""The table of rules: for each of TensorFlow's operation types, the PyTorch calls that compute it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from portproof.frontends.twin.call import Call

Compute = Callable[[Call], Any]


@dataclass(frozen=True)
class Rule:
    compute: Compute  # returns one value, or a list with one for each output
    # Runs as it is, whatever its inputs. Any other rule runs unrecorded when all its inputs are known.
    direct: bool


RULES: dict[str, Rule] = {}


def rule(*types: str, direct: bool = False) -> Callable[[Compute], Compute]:
    def register(compute: Compute) -> Compute:
        for name in types:
            if name in RULES:
                raise ValueError(f"two rules are for {name}")
            RULES[name] = Rule(compute, direct)
        return compute

    return register
