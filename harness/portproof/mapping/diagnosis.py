"""What is said of a failing segment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from portproof.ir.node import Node
from portproof.ir.replay import Patches


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """Why one segment fails, and the edit that was tried on it."""

    cause: str
    problem: str  # "{layers}" stands for the port's layers, once they are folded
    fix: str = ""
    port_does: str = ""
    reference_does: str = ""
    blamed: tuple[Node, ...] = ()  # the port's nodes, likeliest first
    counterparts: tuple[Node, ...] = ()  # the reference's
    patches: Patches = field(default_factory=dict)
    confirmed: bool = True
    error: float | None = None
    error_after_fix: float | None = None
    alike: str = ""  # diagnoses of one cause with the same text here share a fix
    # Which line of a blamed node is the one to edit: where its module was made, where it was called, or,
    # for an omission, what lies between the first two.
    line: Literal["setting", "call", "between"] = "setting"
    evidence: Mapping[str, Any] = field(default_factory=dict)
    end: Node | None = None  # of the failing segment
