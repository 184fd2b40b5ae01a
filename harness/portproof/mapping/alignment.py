"""What is known of one pass of both sides, across probes: pairings, cut points and the fixes in force."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from portproof.ir.node import Node, ancestry
from portproof.ir.reference import PassName
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.layout import Layout
from portproof.mapping.mapping import WeightMapping
from portproof.mapping.matching import Cut, best_of
from portproof.mapping.pairing import Pairer
from portproof.mapping.probe import Probe, own_draw
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit

Allowed = Callable[[tuple[int, ...]], Sequence[Layout]]  # the layouts in which a port's tensor of this shape may agree


@dataclass(frozen=True)
class Goal:
    """A result of the port that must equal one of the reference's."""

    name: str
    end: Node  # made by `result_of`, so that an edit can come after the port's last operation
    reference: Node
    layouts: Allowed | None = None  # None allows any

    def error(self, port: torch.Tensor, reference: torch.Tensor) -> float:
        return best_of(port, reference, self.layouts(tuple(port.shape)) if self.layouts else ())[0]


def result_of(node: Node) -> Node:
    function = torch.ops.aten.alias.default
    return Node(node.side, "result", "move", node.shape, node.is_float, function, {"self": node}, origin=node.origin)


class Alignment:
    def __init__(
        self,
        pass_name: PassName,
        port: Structure,
        reference: Structure,
        inputs: Mapping[str, torch.Tensor],
        mapping: WeightMapping,
        unpaired: Callable[[str], torch.Tensor],
        forced: Mapping[str, Sequence[str]],
        inference: bool = False,
    ) -> None:
        self.pass_name = pass_name
        self.port, self.reference = port, reference
        self.inputs = inputs  # in the port's layout
        self.mapping = mapping
        self.unpaired = unpaired  # the value of a port's weight that has no partner
        self.draws = WeightMapping()
        self.pairer = Pairer(port, reference, forced, inference)
        self.patches: dict[Node, Node] = {}
        self.diagnoses: list[Diagnosis] = []
        self.trials = 0  # edits that diagnosis has tried
        self.is_cut_short = False  # differences were left unexplained, for want of trials
        # As the first probe left them:
        self.is_paired = False
        self.cuts: dict[Node, Cut] = {}
        self.goals: list[Goal] = []
        self.unexamined: set[Node] = set()  # downstream of a fault that changed a shape, so not examined
        self.undecided: list[Unit] = []  # tied units whose trials ran out

    def now(self, node: Node) -> Node:
        return self.patches.get(node, node)

    def reads(self, node: Node) -> tuple[Node, ...]:
        return self.now(node).inputs

    def sources(self, node: Node) -> Sequence[Node]:
        """The nodes of the port's graph that this one reads, through any edit."""
        if node not in self.patches:
            return node.inputs
        return [item for item in ancestry(self.reads(node), _is_recorded, self.reads)[1] if item.side == "port"]


def _is_recorded(node: Node) -> bool:
    return node.index >= 0


class Leaves:
    """Both sides' leaves under one probe. Probe weights flow from the reference to the port."""

    def __init__(self, alignment: Alignment, probe: Probe) -> None:
        self.probe = probe
        self._alignment = alignment
        self._converted: dict[str, torch.Tensor] = {}

    def forget(self, name: str) -> None:
        self._converted.pop(name, None)

    def release(self) -> None:
        self._converted.clear()
        self.probe.release()

    def weight(self, name: str) -> torch.Tensor:
        if name not in self._converted:
            mapping = self._alignment.mapping
            paired = mapping.of_port(name)
            self._converted[name] = mapping.value(name, self.probe.weight) if paired else self._alignment.unpaired(name)
        return self._converted[name]

    def __call__(self, node: Node) -> torch.Tensor | None:
        if not node.is_leaf:
            return None
        if node.side == "reference":
            return self.probe.leaf(node)
        if node.kind == "weight":
            return self.weight(node.name)
        if node.kind == "input":
            return self._alignment.inputs[node.name]
        links = self._alignment.draws.of(node)
        if not links:
            return own_draw(node, self.probe.givens.seed)
        return self._alignment.draws.value(node.name, lambda _: self.probe.value(links[0].reference.leaf))
