"""What is said of a failing segment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from portproof.ir.node import Node
from portproof.ir.place import Place
from portproof.ir.replay import Patches
from portproof.mapping.layout import Layout
from portproof.source.edits import Edit


@dataclass(frozen=True)
class Graft:
    """One of the port's tensors should be one of the reference's."""

    ours: Node
    reader: Node | None  # set if only this node is to read the new tensor
    theirs: Node
    layout: Layout
    template: str = ""  # if `theirs` is only an ingredient: the code, with {} for it
    edits: tuple[Edit, ...] = ()  # that the template needs


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """Why one segment fails, the patch that mends its replay, and the edits that may mend its source."""

    cause: str
    problem: str  # "{layers}" stands for the port's layers, once they are folded
    fix: str = ""
    port_does: str = ""
    reference_does: str = ""
    blamed: tuple[Node, ...] = ()  # the port's nodes, likeliest first
    counterparts: tuple[Node, ...] = ()  # the reference's
    patches: Patches = field(default_factory=dict)
    confirmed: bool = False  # `patches` do just what `fix` says, at any size; or the problem is a fact that was seen
    error: float | None = None
    error_after_fix: float | None = None
    group: str = ""  # diagnoses of one cause and one group are one mistake
    # Which line of a blamed node is the one to edit: where its module was made, where it was called, or,
    # for an omission, what lies between the first two.
    line: Literal["setting", "call", "between"] = "setting"
    places: tuple[Place, ...] = ()  # if the blamed nodes' are not the lines to show
    ways: Mapping[str, Sequence[Edit]] = field(default_factory=dict)  # to mend the source, by name, the best first
    beside_diff: str = ""  # said in place of `fix` once one of those has worked
    graft: Graft | None = None  # from which more of those are made
    # The kind of layer that only the port has, or only the reference. One of each may be a layer that has moved.
    extra: str = ""
    missing: str = ""
    evidence: Mapping[str, Any] = field(default_factory=dict)
    end: Node | None = None  # of the failing segment
