"""Both sides' gradients, with the port held to the reference's values at every cut point.

Each kink (a ReLU, a maximum) then sees the same bits on both sides, so rounding can't flip it, and the
error of a deep network stays that of one linear pass.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from portproof.ir.node import Node, ancestry
from portproof.ir.replay import Patches, Replay
from portproof.mapping.alignment import Goal
from portproof.mapping.mapping import Link
from portproof.mapping.matching import magnitude
from portproof.mapping.sweep import Sweep

SEPARATELY = 6  # up to this many terms are compared one by one, so that a large one can't hide a small one
_NEGLIGIBLE = 1e-2  # of the largest gradient in the same layer or next to it
_WHOLE = 2**18  # elements; of a larger gradient only a few projections are kept
_PROJECTIONS = 16


@dataclass(frozen=True)
class Gradients:
    """One side's, from one group of terms. What got no gradient is absent."""

    elements: dict[Link, torch.Tensor] = field(default_factory=dict)  # see _condensed
    sizes: dict[Node, float] = field(default_factory=dict)  # of each weight's
    cut_points: dict[Node, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class GradientMismatch:
    link: Link
    error: float
    is_finite: bool  # the port's gradient


class Backward:
    def __init__(self, sweep: Sweep, goals: Sequence[Goal], dtype: torch.dtype = torch.float32) -> None:
        self.sweep, self.dtype = sweep, dtype
        alignment = sweep.alignment
        self.groups = [[goal] for goal in goals] if len(goals) <= SEPARATELY else [list(goals)]
        used = {node.name: node for node in alignment.reference.graph.live if node.kind == "weight"}
        ours = {node.name: node for node in alignment.port.graph.live if node.kind == "weight"}
        links = [link for link in alignment.mapping.links if link.role in ("same", "second")]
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
        self.cut_points = {node: cut for node, cut in sweep.cuts.items() if partners.get(node) is cut.reference}
        self._twin = Replay(self._given(self._theirs), None, dtype)
        self._links_of: dict[Node, list[Link]] = {}
        for link, pair in self.leaves.items():
            for leaf in pair:
                self._links_of.setdefault(leaf, []).append(link)
        cut_points = {cut.reference for cut in self.cut_points.values()}
        self.reference = [
            self._gradients(self._twin, [goal.reference for goal in group], self._theirs, cut_points)
            for group in self.groups
        ]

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
            self._gradients(replay, [goal.end for goal in group], self._ours, self.cut_points) for group in self.groups
        ]

    def _gradients(
        self, replay: Replay, ends: list[Node], weights: Collection[Node], cut_points: Collection[Node]
    ) -> Gradients:
        """Each weight's gradient is dropped as soon as it is noted: together they are as large as the model."""
        found = Gradients()
        total = torch.stack([replay.value(end).sum() for end in ends]).sum()
        reached = {node: value for node, value in replay.values.items() if value.requires_grad}
        leaves = {node: reached[node] for node in weights if node in reached}

        def note_weight(node: Node, leaf: torch.Tensor) -> None:
            if leaf.grad is None:
                return
            gradient, leaf.grad = leaf.grad.to_dense(), None
            found.sizes[node] = magnitude(gradient)
            for link in self._links_of[node]:
                found.elements[link] = _condensed((link.port if node.side == "port" else link.reference).read(gradient))

        def note_cut_point(node: Node, gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                found.cut_points[node] = gradient.to_dense()

        with contextlib.ExitStack() as stack:
            for node, leaf in leaves.items():
                stack.enter_context(leaf.register_post_accumulate_grad_hook(functools.partial(note_weight, node)))
            for node in (node for node in cut_points if node in reached):
                stack.enter_context(reached[node].register_hook(functools.partial(note_cut_point, node)))
            if total.requires_grad and leaves:
                torch.autograd.backward(total, retain_graph=True, inputs=list(leaves.values()))
        return found

    def mismatches(
        self, port: list[Gradients], tolerance: float, patches: Patches | None = None
    ) -> Iterator[GradientMismatch]:
        """Over the weights that both sides train. A grafted part reads the reference's, so those are left out."""
        alignment = self.sweep.alignment
        grafted = set(
            ancestry([*alignment.patches.values(), *(patches or {}).values()], lambda node: node.index >= 0)[1]
        )
        for ours, theirs in zip(port, self.reference, strict=True):
            scales = self._scales(theirs.sizes)
            for link, (left, right) in self.leaves.items():
                if right in grafted or not (
                    alignment.port.is_trainable(left) and alignment.reference.is_trainable(right)
                ):
                    continue
                either = ours.elements.get(link, theirs.elements.get(link))
                if either is None:
                    continue
                a, b = (
                    side.elements[link] if link in side.elements else torch.zeros_like(either)
                    for side in (ours, theirs)
                )
                # A gradient that is zero in theory (a bias before a norm) is judged against its neighbours.
                size = max(magnitude(b), _NEGLIGIBLE * scales.get(right, 0.0), 1e-30)
                error = magnitude(a - b) / size
                if not error <= tolerance and bool(b.isfinite().all()):
                    yield GradientMismatch(link, error, bool(a.isfinite().all()))

    def _scales(self, sizes: Mapping[Node, float]) -> dict[Node, float]:
        reference = self.sweep.alignment.reference
        own = {unit: max((sizes.get(leaf, 0.0) for leaf in unit.weights), default=0.0) for unit in reference.units}
        near = {
            unit: max(own[other] for other in (unit, *reference.upstream[unit], *reference.downstream[unit][:4]))
            for unit in own
        }
        return {leaf: near[unit] for unit in own for leaf in unit.weights}

    def differing_cut_points(self, port: list[Gradients], tolerance: float) -> list[Node]:
        """The last first."""
        found = set()
        for ours, theirs in ((a.cut_points, b.cut_points) for a, b in zip(port, self.reference, strict=True)):
            for node, cut in self.cut_points.items():
                if node in ours or cut.reference in theirs:
                    zeros = torch.zeros(cut.shape, dtype=self.dtype)
                    a, b = ours.get(node, zeros), cut.apply(theirs[cut.reference]) if cut.reference in theirs else zeros
                    if not magnitude(a - b) <= tolerance * magnitude(b):
                        found.add(node)
        return sorted(found, key=lambda node: -node.index)


def _condensed(elements: torch.Tensor) -> torch.Tensor:
    """Random signed sums along the longest axis. They keep norms and distances, and unlike a sample miss no element."""
    if elements.numel() <= _WHOLE:
        return elements
    if max(elements.shape) * _PROJECTIONS > elements.numel():
        elements = torch.nn.functional.pad(elements.reshape(-1), (0, -elements.numel() % 512)).view(-1, 512)
    axis = elements.shape.index(max(elements.shape))
    bits = torch.randint(2, (_PROJECTIONS, elements.shape[axis]), generator=torch.Generator().manual_seed(0))
    return torch.tensordot((2 * bits - 1).to(elements) / _PROJECTIONS**0.5, elements, ([1], [axis]))
