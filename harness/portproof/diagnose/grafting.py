"""Shrinking a failing segment: the fewest operations of the port that must give way to the reference's."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from portproof.diagnose.editing import reader_of
from portproof.ir.code import as_code, spelling
from portproof.ir.node import Node, ancestry
from portproof.ir.replay import Patches, ReplayError
from portproof.ir.vocabulary import PADS, VIEWS, number_in
from portproof.mapping import layout as layouts
from portproof.mapping.elements import behind_views
from portproof.mapping.layout import Layout
from portproof.mapping.matching import best_of
from portproof.mapping.segment import Segment, Trial
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit

BUDGET = 500  # trials for one segment
WORK = 4e8  # and the elements that they may compute in all
# A graft that repairs the whole segment wins over one that is this much smaller and repairs only a part.
MARGIN = 2
_LONGEST_CODE = 240  # characters; the line of the reference says more than a longer formula
_ROOTS = ("sqrt", "rsqrt", "pow", "std", "linalg_vector_norm")


@dataclass(frozen=True)
class Site:
    """A tensor of the port: everywhere, or only as `reader` sees it."""

    node: Node
    reader: Node | None


@dataclass(frozen=True)
class Part:
    """One side's operations inside a difference."""

    side: Structure
    nodes: list[Node]  # all of them, inputs first
    inputs: list[Node]  # the cut points and inputs that they start from
    result: Node

    @property
    def dynamic(self) -> list[Node]:
        """Without the weights' own preparation; but a penalty on the weights is nothing else."""
        static = self.side.graph.static if self.inputs else {}
        return [node for node in self.nodes if node not in static and node.op != "layout"]

    @property
    def steps(self) -> list[Node]:
        """The operations that compute on activations."""
        return [node for node in self.dynamic if node.kind != "move" and node not in self.side.graph.masks]

    @property
    def units(self) -> list[Unit]:
        side = self.side
        found = (unit for node in self.nodes for unit in (*side.starting_at.get(node, ()), side.owner.get(node)))
        return list(dict.fromkeys(unit for unit in found if unit))

    def having(self, *kinds_or_ops: str) -> list[Node]:
        return [node for node in self.dynamic if node.kind in kinds_or_ops or node.op in kinds_or_ops]

    def unlike(self, other: Part) -> tuple[Node, ...]:
        """Its steps, those that the other side lacks first."""
        known = {node.op for node in other.steps}
        return tuple(sorted(self.steps, key=lambda node: node.op in known))

    @property
    def signature(self) -> list[str]:
        return [spelling(node) if node.kind in ("elementwise", "softmax") else node.kind for node in self.steps]

    @property
    def is_norm(self) -> bool:
        is_written_out = self.having("reduce") and self.having("rsqrt", "sqrt")
        return bool(self.having("norm", "var", "std", "var_mean") or list(epsilons(self.nodes)) or is_written_out)

    @property
    def as_code(self) -> str:
        return as_code(self.dynamic, functools.partial(described, self.side))


def described(side: Structure, node: Node) -> str:
    """What a name in printed code stands for."""
    source = behind_views(node)
    if source.is_leaf:
        return (
            f"the {source.kind} {source.name}"
            if source.kind in ("input", "weight")
            else f"a tensor of shape {node.shape}"
        )
    return f"the result of {side.node_name(source)}"


def epsilons(nodes: Sequence[Node]) -> Iterator[tuple[Node, str, float]]:
    """Each small constant that keeps a division safe: its node, its argument and its value."""
    for node in nodes:
        if node.kind == "norm" and node.arguments.get("eps") is not None:
            yield node, "eps", node.arguments["eps"]
        elif node.op in ("add", "clamp_min", "clamp", "maximum", "fmax"):
            reader = reader_of(node, nodes)
            if any(near.op in _ROOTS for near in (*node.inputs, *([reader] if reader else []))):
                for name in ("other", "self", "min"):
                    if 0 < (value := number_in(node.arguments.get(name)) or 0) <= 0.1:
                        yield node, name, value


@dataclass(frozen=True)
class Difference:
    segment: Segment
    site: Site
    layout: Layout
    ours: Part
    theirs: Part
    patches: Patches
    trial: Trial

    def values(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Both sides' tensors at the site, in the port's layout, if they have one size."""
        try:
            ours, theirs = self.segment.value(self.site.node), self.segment.value(self.theirs.result)
        except ReplayError:
            return None
        return (ours, self.layout.apply(theirs, ours.shape)) if ours.numel() == theirs.numel() else None

    @property
    def has_same_inputs(self) -> bool:
        cuts = self.segment.cuts
        held = {cuts[node].reference if node in cuts else node.name for node in self.ours.inputs}
        return held == {node if node in self.segment.holders else node.name for node in self.theirs.inputs}

    @property
    def in_loss(self) -> bool:
        reader, ours = self.site.reader or self.site.node, self.ours
        is_squashed = ours.having("softmax", "sigmoid") and not self.segment.end.origin.in_model
        only_moves_in_model = ours.dynamic and not ours.steps and all(node.origin.in_model for node in ours.dynamic)
        is_only_order = not (ours.dynamic or self.theirs.steps) and self.has_same_inputs
        only_moves_in_model = only_moves_in_model or (is_only_order and self.site.node.origin.in_model)
        feeds_loss = (not reader.origin.in_model or is_squashed) and not only_moves_in_model
        return self.segment.alignment.pass_name == "losses" and bool(feeds_loss)

    def only_moves(self) -> list[Node] | None:
        """Both sides' moves other than views, if the sides differ in nothing else."""
        ours, theirs = self.ours, self.theirs
        moves = [node for node in (*ours.dynamic, *theirs.dynamic) if node.kind == "move" and node.op not in VIEWS]
        # A bias or an activation may come before a crop on one side, and after it on the other.
        commutes = (
            moves and ours.signature == theirs.signature and all(node.kind == "elementwise" for node in ours.steps)
        )
        return moves if self.has_same_inputs and (commutes or not (ours.steps or theirs.steps)) else None

    def unpaired(self) -> tuple[list[Unit], list[Unit]]:
        """The port's layers that have no partner, and the reference's. A constant in a buffer is no layer."""

        def layers(part: Part) -> Iterator[Unit]:
            for unit in (unit for unit in part.units if unit.weights):
                if unit.kind != "affine" or any(map(part.side.is_trainable, unit.weights)) or len(unit.weights) > 2:
                    yield unit

        pairer = self.segment.alignment.pairer
        extra = [unit for unit in layers(self.ours) if unit not in pairer.partners]
        return extra, [unit for unit in layers(self.theirs) if not pairer.takers.get(unit)]


def as_the_reference(theirs: Part) -> str:
    if not theirs.dynamic:
        return "Pass the tensor on unchanged."
    if len(theirs.as_code) > _LONGEST_CODE:
        return "Compute it as the reference does."
    layout = " (in its order of axes)" if theirs.having("reduce", "softmax", "move") else ""
    return f"Compute it as the reference does{layout}: {theirs.as_code}."


def replacing(segment: Segment, site: Site, node: Node) -> dict[Node, Node]:
    if site.reader is None:
        return {site.node: node}
    return {site.reader: segment.now(site.reader).rewired({site.node: node})}


def smallest_difference(segment: Segment) -> Difference | None:
    """None if the two ends have different sizes and no graft mends that."""
    work = sum(node.size for node in segment.port) + 1
    budget = max(40, min(BUDGET, int(WORK / work)))
    candidates = sorted(_candidates(segment), key=lambda candidate: candidate[0])
    whole = [candidate for candidate in candidates if candidate[2] is segment.goal and _is_last(segment, candidate[1])]
    best: tuple[float, Site, Node, Layout, tuple[int, ...], Trial] | None = None
    for cost, site, theirs, layout, shape in itertools.chain(candidates[:budget], whole):
        if best is not None and cost > best[0] + MARGIN:
            break
        if segment.goal.size <= 8:
            held = segment.graft(theirs, layout, shape, site.reader or site.node)
        else:
            held = Node("port", "constant", "constant", shape, value=layout.apply(segment.value(theirs), shape))
            held = held if site.reader else _copy_of(held)
        trial = segment.attempt(replacing(segment, site, held), (site.node, behind_views(theirs)))
        if trial is None:
            continue
        # A pointwise operation after a graft agrees in any layout. The true one was the nearest before the graft.
        is_nearer = best is not None and best[1:3] == (site, theirs)
        is_nearer = is_nearer and best is not None and _gap(segment, site, theirs, layout) < _gap(segment, *best[1:4])
        if trial.is_complete or best is None or is_nearer:
            best = (cost, site, theirs, layout, shape, trial)
            if trial.is_complete:
                break
    if best is None:
        return None
    _, site, theirs, layout, shape, trial = best
    patches = replacing(segment, site, segment.graft(theirs, layout, shape, site.reader or site.node))
    parts = _from_one_root(segment, port_part(segment, site.node), reference_part(segment, theirs))
    return Difference(segment, site, layout, *parts, patches, trial)


def _gap(segment: Segment, site: Site, theirs: Node, layout: Layout) -> float:
    try:
        ours, wanted = segment.value(site.node), segment.value(theirs)
    except ReplayError:
        return math.inf
    return best_of(ours, wanted, [layout])[0]


def _from_one_root(segment: Segment, ours: Part, theirs: Part) -> tuple[Part, Part]:
    """A sigmoid matches the inside of a SiLU. Such a cut point would make one wrong activation look like wiring."""
    held = {segment.cuts[node].reference for node in ours.inputs if node in segment.cuts} | set(theirs.inputs)
    root = min(held, key=lambda node: node.index, default=None)
    if len(held) < 2 or root not in segment.holders or root is None:
        return ours, theirs

    def back_to(part: Part, start: Node) -> Part:
        graph = part.side.graph
        nodes, ends = ancestry(
            [part.result], lambda n: n is start or n.is_leaf or (n.kind != "elementwise" and n.op not in VIEWS)
        )
        is_pointwise = [node for node in ends if node not in graph.static] == [start]
        return (
            Part(part.side, nodes, [start], part.result)
            if is_pointwise and not any(map(graph.static.get, ends))
            else part
        )

    wider = back_to(ours, segment.holders[root]), back_to(theirs, root)
    return wider if wider[0] is not ours and wider[1] is not theirs else (ours, theirs)


def _copy_of(constant: Node) -> Node:
    return Node("port", "alias", "move", constant.shape, True, torch.ops.aten.alias.default, {"self": constant})


def _is_last(segment: Segment, site: Site) -> bool:
    return site.reader is segment.end if segment.end.op == "result" else site == Site(segment.end, None)


def port_part(segment: Segment, node: Node) -> Part:
    inside = set(segment.port)
    nodes, boundary = ancestry([node], lambda item: item not in inside, segment.alignment.reads)
    inputs = [item for item in boundary if item.side == "port" and item.kind not in ("weight", "constant", "draw")]
    own = [item for item in nodes if item.side == "port"]
    return Part(segment.alignment.port, own, inputs, node)


def reference_part(segment: Segment, node: Node) -> Part:
    inside = set(segment.reference)
    nodes, boundary = ancestry([node], lambda item: item not in inside)
    inputs = [item for item in boundary if item.kind not in ("weight", "constant", "draw")]
    return Part(segment.alignment.reference, nodes, inputs, node)


def _candidates(segment: Segment) -> Iterator[tuple[float, Site, Node, Layout, tuple[int, ...]]]:
    port, reference = segment.alignment.port, segment.alignment.reference
    theirs = _reference_tensors(segment)
    their_costs = {node: _cost(reference_part(segment, node)) for node in theirs}
    for site in _sites(segment):
        try:
            shape = tuple(segment.value(site.node).shape)
        except ReplayError:
            shape = site.node.shape
        part = port_part(segment, site.node)
        cost, cuts = _cost(part), [segment.cuts[item] for item in part.inputs if item in segment.cuts]
        reader = segment.now(site.reader).kind if site.reader else None
        for node, read_by in theirs.items():
            is_mask = (site.node in port.graph.masks, node in reference.graph.masks)
            total = cost + their_costs[node] + 0.01 * (reader not in read_by) + 0.5 * (is_mask[0] != is_mask[1])
            if node.size == math.prod(shape):
                if node.op in VIEWS and reader not in read_by:
                    continue
                # Equal shapes may hide another order, as of heads within the batch. The last cut point knows it.
                kept = [cut.layout for cut in cuts if (cut.shape, cut.reference.shape) == (shape, node.shape)]
                options = list(dict.fromkeys([*kept[:1], *layouts.likely(node.shape, shape, segment.hints)[:3]]))
                if site.reader is segment.end and node is segment.goal and segment.layouts:
                    options = list(segment.layouts(shape))[:1]
                yield from ((total + 0.001 * rank, site, node, layout, shape) for rank, layout in enumerate(options))
            elif (
                reader in read_by
                and reader in ("convolution", "matmul", "pool", "move")
                and len(node.shape) == len(shape)
            ):
                yield total + 0.1, site, node, Layout.of(node.shape), node.shape


def _cost(part: Part) -> float:
    return len(part.steps) + 0.02 * len(part.dynamic)


def _sites(segment: Segment) -> Iterator[Site]:
    port, inside = segment.alignment.port, set(segment.port)
    for node in segment.port:
        now = segment.now(node)
        is_step = port.in_loop(node) and now.kind != "recurrent"
        if node.side != "port" or node in port.graph.static or (is_step and node is not segment.end):
            continue
        if now.is_float and (now.kind != "move" or len(port.graph.consumers.get(node, ())) > 1):
            yield Site(node, None)
        if now.kind != "move" or now.op in ("cat", "stack", "result", *PADS):
            for item in now.inputs[:4]:
                is_own_site = item in inside and segment.now(item).kind != "move" and now.op != "result"
                if item.is_float and item not in port.graph.static and item.kind != "constant" and not is_own_site:
                    yield Site(item, node)


def _reference_tensors(segment: Segment) -> dict[Node, set[str | None]]:
    """Each tensor that could be grafted, and the kinds of operation that read it."""
    reference = segment.alignment.reference
    found: dict[Node, set[str | None]] = {}
    for node in segment.reference:
        if not reference.in_loop(node) and node.op not in VIEWS:
            found.setdefault(node, set())
            for item in node.inputs[:4] if node.kind != "move" or node.op in ("cat", *PADS) else ():
                found.setdefault(item, set()).add(node.kind)
    for node in segment.reference_boundary:
        found.setdefault(node, set())
    found.setdefault(segment.goal, set()).add("move")
    return {
        node: kinds
        for node, kinds in found.items()
        if node.is_float and (node not in reference.graph.static or node is segment.goal)
    }
