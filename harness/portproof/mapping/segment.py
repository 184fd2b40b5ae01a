"""A failing segment, and the bench on which edits to it are tried."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from portproof.ir.node import Node, ancestry
from portproof.ir.replay import Patches, Replay, ReplayError
from portproof.mapping.alignment import Alignment, Allowed, Leaves
from portproof.mapping.elements import behind_views
from portproof.mapping.layout import Layout
from portproof.mapping.matching import ROUNDING, Cut, Matcher, best_of, closest

NEAR_MISS = 5e-2  # an error below this may be rounding, made larger by the segment; float64 decides


@dataclass(frozen=True)
class Trial:
    """What an edit did."""

    before: float
    after: float
    is_complete: bool  # the whole segment agrees, not only a tensor inside it


class Segment:
    """The port's nodes from the last cut points to `end`, and the reference's from the same points to `goal`."""

    def __init__(
        self,
        alignment: Alignment,
        leaves: Leaves,
        cuts: Mapping[Node, Cut],
        end: Node,
        goal: Node,
        hints: Sequence[Layout] = (),
        layouts: Allowed | None = None,
        tolerance: float = ROUNDING,
        witness: Callable[[], Leaves] | None = None,
    ) -> None:
        self.alignment, self.leaves, self.cuts = alignment, leaves, cuts
        self.end, self.goal = end, goal
        self.layouts = layouts  # the only ones in which the end may agree; None allows any
        self.tolerance = tolerance
        self._witness, self.has_witness = witness, witness is not None
        self.port, self.port_boundary = ancestry([end], self._is_given, alignment.reads)
        own = {cuts[node].reference: node for node in self.port_boundary if node in cuts}
        self.holders = {cut.reference: node for node, cut in cuts.items() if cut.reference is not goal} | own
        self.reference, self.reference_boundary = ancestry([goal], lambda node: node in self.holders or node.is_leaf)
        self.hints = list(dict.fromkeys([*(cuts[node].layout for node in own.values()), *hints]))
        self._replay = self._replay_on(leaves, {}, torch.float32)
        self._matcher: Matcher | None = None

    def _is_given(self, node: Node) -> bool:
        return node.is_leaf or (node in self.cuts and node is not self.end)

    def _replay_on(self, leaves: Leaves, patches: Patches, dtype: torch.dtype) -> Replay:
        def given(node: Node) -> torch.Tensor | None:
            if node in self.cuts and node is not self.end and node not in patches:
                return self.cuts[node].apply(leaves.probe.value(self.cuts[node].reference))
            return leaves(node)

        return Replay(given, {**self.alignment.patches, **patches}, dtype)

    @contextlib.contextmanager
    def mended(self, patches: Patches) -> Iterator[Segment]:
        """The same segment with an edit in force, for looking for a second fault behind it."""
        before = dict(self.alignment.patches)
        self.alignment.patches.update(patches)
        try:
            arguments = (self.end, self.goal, self.hints, self.layouts, self.tolerance, self._witness)
            yield Segment(self.alignment, self.leaves, self.cuts, *arguments)
        finally:
            self.alignment.patches.clear()
            self.alignment.patches.update(before)

    def now(self, node: Node) -> Node:
        return self.alignment.now(node)

    def value(self, node: Node) -> torch.Tensor:
        """Of either side's node, before any edit. Raises ReplayError."""
        is_theirs = node.side == "reference" and node.index >= 0
        return self.leaves.probe.value(node) if is_theirs else self._replay.value(node)

    def edited(self, patches: Patches) -> Replay:
        replay = self._replay_on(self.leaves, patches, torch.float32)
        stale = self._downstream(patches)
        known = (node for node in (*self.port, *self.port_boundary) if node not in stale)
        replay.values.update((node, self._replay.values[node]) for node in known if node in self._replay.values)
        return replay

    def _downstream(self, patches: Patches) -> set[Node]:
        stale = set(patches)
        for node in self.port:
            if not stale.isdisjoint(self.alignment.reads(node)):
                stale.add(node)
        return stale

    def compare(self, value: torch.Tensor, expected: torch.Tensor) -> tuple[float, Layout]:
        if self.layouts is None:
            return closest(value, expected, self.hints, self.tolerance)
        return best_of(value, expected, self.layouts(tuple(value.shape)))

    def error(self, patches: Patches | None = None, is_precise: bool = True) -> tuple[float, Layout]:
        """At the end. A near miss is measured again in float64, on both sides."""
        try:
            value = (self.edited(patches) if patches else self._replay).value(self.end)
            error, layout = self.compare(value, self.value(self.goal))
            if self.tolerance < error < (NEAR_MISS if patches is None else 1e-3) and is_precise:
                error = min(error, self._precise_error(patches or {}))
        except ReplayError:
            return math.inf, Layout.of(self.goal.shape)
        return error, layout

    def _precise_error(self, patches: Patches) -> float:
        probe = self.leaves.probe
        twin = Replay(lambda node: probe.value(node) if node in self.holders else probe.leaf(node), None, torch.float64)
        try:
            ours = self._replay_on(self.leaves, patches, torch.float64).value(self.end)
            return self.compare(ours, twin.value(self.goal))[0]
        except ReplayError:
            return math.inf

    def attempt(self, patches: Patches, grafted: Collection[Node] = ()) -> Trial | None:
        """None if the edit makes no tensor agree. The `grafted` nodes agree by construction, and so do not count."""
        self.alignment.trials += 1
        replay = self.edited(patches)
        try:
            error = self.compare(replay.value(self.end), self.value(self.goal))[0]
            if self.tolerance < error < 1e-3:
                error = self.error(patches)[0]
        except ReplayError:
            error = math.inf
        if error <= self.tolerance:
            return Trial(self.error(is_precise=False)[0], error, True) if self._holds_elsewhere(patches) else None
        if self.goal.size == 1:
            return None  # a loss has many spellings, so that one tensor inside it agrees says little
        if self._matcher is None:
            theirs = [node for node in self.reference if node.is_float and node.kind != "move" and node.size > 1]
            self._matcher = Matcher([n for n in theirs if n not in self.alignment.reference.graph.masks], self.value)
        stale = self._downstream(patches)
        changed = [node for node in self.port if node in stale and node in replay.values and node not in grafted]
        for node in filter(self._is_activation, reversed(changed)):
            cut = self._matcher.find(replay.values[node], self.hints)
            if cut is not None and behind_views(cut.reference) not in grafted:
                before = self._error_before(node, cut)
                if before > 3 * ROUNDING:
                    return Trial(before, cut.error, False)
        return None

    def _is_activation(self, node: Node) -> bool:
        graph = self.alignment.port.graph
        return node.is_float and node.kind != "move" and node not in graph.static and node not in graph.masks

    def _error_before(self, node: Node, cut: Cut) -> float:
        try:
            return closest(self.value(node), self.value(cut.reference), [cut.layout])[0]
        except ReplayError:
            return math.inf

    def _holds_elsewhere(self, patches: Patches) -> bool:
        """A constant fitted to a handful of numbers proves nothing until it fits another probe too."""
        if self.goal.size > 8 or self._witness is None:
            return True
        leaves = self._witness()
        try:
            value = self._replay_on(leaves, patches, torch.float32).value(self.end)
            return self.compare(value, leaves.probe.value(self.goal))[0] <= max(self.tolerance, 1e-4)
        except ReplayError:
            return False

    def graft(self, theirs: Node, layout: Layout, shape: Sequence[int], before: Node) -> Node:
        """A node that computes the reference's tensor from the port's cut points that precede `before`."""
        limit = before.index if before.index >= 0 else math.inf

        def is_held(node: Node) -> bool:
            return node in self.holders and self.holders[node].index < limit

        inside, boundary = ancestry([theirs], lambda node: is_held(node) or node.is_leaf)
        swap: dict[Node, Node] = {}
        for node in filter(is_held, boundary):
            ours = self.holders[node]
            swap[node] = laid_out(ours, self.cuts[ours].layout.inverse, node.shape)
        for node in inside:
            swap[node] = node.rewired(swap)
        return laid_out(swap.get(theirs, theirs), layout, shape)


def laid_out(node: Node, layout: Layout, shape: Sequence[int]) -> Node:
    def apply(self: torch.Tensor) -> torch.Tensor:
        return layout.apply(self, shape)

    fields = {"op": "layout", "kind": "move", "function": apply, "arguments": {"self": node}, "result": None}
    return replace(node, side="reference", shape=tuple(shape), tracked=True, index=-1, **fields)  # type: ignore[arg-type]
