"""Both sides' gradients, with the port held to the reference's values at every cut point.

Each kink (a ReLU, a maximum) then sees the same bits on both sides, so rounding can't flip it, and the
error of a deep network stays that of one linear pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from portproof.align.alignment import Goal
from portproof.align.mapping import Link
from portproof.align.matching import magnitude
from portproof.align.sweep import Sweep
from portproof.graph.node import Node, ancestry
from portproof.record.replay import Patches, Replay

Gradients = dict[Node, torch.Tensor]
SEPARATELY = 6  # up to this many terms are compared one by one, so that a large one can't hide a small one
_NEGLIGIBLE = 1e-2  # of the largest gradient in the same layer or next to it


@dataclass(frozen=True)
class Mismatch:
    link: Link
    error: float
    ours: torch.Tensor
    theirs: torch.Tensor


class Backward:
    def __init__(self, sweep: Sweep, goals: Sequence[Goal], dtype: torch.dtype = torch.float32) -> None:
        self.sweep, self.dtype = sweep, dtype
        alignment = sweep.alignment
        self.groups = [[goal] for goal in goals] if len(goals) <= SEPARATELY else [list(goals)]
        used = {node.name: node for node in alignment.reference.graph.live if node.kind == "weight"}
        ours = {node.name: node for node in alignment.port.graph.live if node.kind == "weight"}
        links = [link for link in alignment.mapping.links if link.role != "fold"]
        # Where the port has two weights for one, each gets a part of the gradient; that is reported as wiring.
        whole = Counter(link.reference.leaf.name for link in links if link.role == "same" and link.is_whole)
        links = [link for link in links if whole[link.reference.leaf.name] < 2]
        self.links = [link for link in links if link.port.leaf.name in ours and link.reference.leaf.name in used]
        self.leaves = {link: (ours[link.port.leaf.name], used[link.reference.leaf.name]) for link in self.links}
        learnt = [
            pair
            for pair in self.leaves.values()
            if alignment.port.is_trainable(pair[0]) or alignment.reference.is_trainable(pair[1])
        ]
        self._ours, self._theirs = ({pair[side] for pair in learnt} for side in (0, 1))
        # The results of the weighted layers: no loss bypasses one, so their gradients can be compared too.
        partners = {
            unit.end: options[0].reference.end
            for unit, options in alignment.pairer.partners.items()
            if unit.kind == "linear"
        }
        self.stations = {node: cut for node, cut in sweep.cuts.items() if partners.get(node) is cut.reference}
        self._twin = Replay(self._given(self._theirs), None, dtype)
        watched = [*self._theirs, *(cut.reference for cut in self.stations.values())]
        self.reference = [_gradients(self._twin, [goal.reference for goal in group], watched) for group in self.groups]

    def _given(self, learnt: set[Node]) -> Callable[[Node], torch.Tensor | None]:
        def given(node: Node) -> torch.Tensor | None:
            value = self.sweep.leaves(node)
            return value.detach().to(self.dtype).requires_grad_() if value is not None and node in learnt else value

        return given

    def port(self, patches: Patches | None = None) -> list[Gradients]:
        cuts, alignment = self.sweep.cuts, self.sweep.alignment

        def pinned(node: Node, value: torch.Tensor) -> torch.Tensor:
            if node not in cuts:
                return value
            return cuts[node].apply(self._twin.value(cuts[node].reference).detach()) + (value - value.detach())

        replay = Replay(self._given(self._ours), {**alignment.patches, **(patches or {})}, self.dtype, pinned)
        return [
            _gradients(replay, [goal.end for goal in group], [*self._ours, *self.stations]) for group in self.groups
        ]

    def mismatches(self, port: list[Gradients], tolerance: float, patches: Patches | None = None) -> Iterator[Mismatch]:
        """Over the weights that both sides train. A grafted part reads the reference's, so those are left out."""
        alignment = self.sweep.alignment
        grafted = set(
            ancestry([*alignment.patches.values(), *(patches or {}).values()], lambda node: node.index >= 0)[1]
        )
        for ours, theirs in zip(port, self.reference, strict=True):
            scales = self._scales(theirs)
            for link, (left, right) in self.leaves.items():
                if right in grafted or not (
                    alignment.port.is_trainable(left) and alignment.reference.is_trainable(right)
                ):
                    continue
                a, b = link.both(
                    ours.get(left, torch.zeros(left.shape, dtype=self.dtype)),
                    theirs.get(right, torch.zeros(right.shape, dtype=self.dtype)),
                )
                # A gradient that is zero in theory (a bias before a norm) is judged against its neighbours.
                size = max(magnitude(b), _NEGLIGIBLE * scales.get(right, 0.0), 1e-30)
                error = magnitude(a - b) / size
                if not error <= tolerance and bool(b.isfinite().all()):
                    yield Mismatch(link, error, a, b)

    def _scales(self, gradients: Mapping[Node, torch.Tensor]) -> dict[Node, float]:
        reference = self.sweep.alignment.reference
        sizes = {leaf: magnitude(gradients[leaf]) for leaf in self._theirs if leaf in gradients}
        own = {unit: max((sizes.get(leaf, 0.0) for leaf in unit.weights), default=0.0) for unit in reference.units}
        near = {
            unit: max(own[other] for other in (unit, *reference.upstream[unit], *reference.downstream[unit][:4]))
            for unit in own
        }
        return {leaf: near[unit] for unit in own for leaf in unit.weights}

    def differing_stations(self, port: list[Gradients], tolerance: float) -> list[Node]:
        """The last first."""
        found = set()
        for ours, theirs in zip(port, self.reference, strict=True):
            for node, cut in self.stations.items():
                if node in ours or cut.reference in theirs:
                    zeros = torch.zeros(cut.shape, dtype=self.dtype)
                    a, b = ours.get(node, zeros), cut.apply(theirs[cut.reference]) if cut.reference in theirs else zeros
                    if not magnitude(a - b) <= tolerance * magnitude(b):
                        found.add(node)
        return sorted(found, key=lambda node: -node.index)


def _gradients(replay: Replay, ends: list[Node], watched: list[Node]) -> Gradients:
    total = torch.stack([replay.value(end).sum() for end in ends]).sum()
    nodes = [node for node in dict.fromkeys(watched) if node in replay.values and replay.values[node].requires_grad]
    if not total.requires_grad or not nodes:
        return {}
    found = torch.autograd.grad(total, [replay.values[node] for node in nodes], retain_graph=True, allow_unused=True)
    return {node: gradient.to_dense() for node, gradient in zip(nodes, found, strict=True) if gradient is not None}
