"""Solving for the mapping where the two sides spell a layer differently.

If a region of the port computes what a region of the reference does, then under the right index map the gradients of
one random projection of their results are equal, however either is written. So equal gradients propose the map.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from portproof.ir.node import Node
from portproof.ir.replay import Replay, ReplayError
from portproof.mapping import layout as layouts
from portproof.mapping.alignment import Alignment
from portproof.mapping.elements import behind_views
from portproof.mapping.index_maps import equal_rows, strided_views
from portproof.mapping.layout import Layout
from portproof.mapping.mapping import Link, links_between
from portproof.mapping.matching import Cut, relative_error
from portproof.mapping.pairing import Option
from portproof.mapping.regions import Region, blocks_of, ends_of, meet
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit, Use

_SHIFTS = ("shift", "mean")
_PROJECTIONS, _GUESSES = 2, 4
_TOLERANCE = 1e-4
# Unmapped weights all take one value, which every index map leaves alone. So a region need not be linear in them.
_UNIFORM = 0.7
_TRIALS, _FEWEST_TRIALS = 128, 16  # pairs of ends for one unit; fewer as searches repeat or find nothing
_MAPS = 400  # index maps that are fitted for one unit
_WORK = 5e7  # the elements that those may compute in all

Gradients = dict[Node, torch.Tensor]  # by weight: (elements, projections)


@dataclass(frozen=True)
class Solution:
    option: Option
    agrees: bool  # the two regions give the same values too, not only the same gradients


@dataclass
class Memory:
    """Of one sweep's searches."""

    found: dict[Unit, dict[tuple[object, ...], list[Solution]]] = field(default_factory=dict)
    in_vain: int = 0  # searches that no values confirmed; a port that is built otherwise has many


@dataclass(frozen=True)
class _Match:
    ours: Use
    theirs: Use
    link: Link
    is_new: bool


class Solver:
    def __init__(
        self,
        alignment: Alignment,
        cuts: Mapping[Node, Cut],
        hints: Sequence[Layout],
        known: Callable[[Node], torch.Tensor | None],
        memory: Memory,
    ) -> None:
        """`known` gives any node of the reference, and the port's leaves and nodes up to the unit to be solved."""
        self._alignment, self._mapping, self._hints = alignment, alignment.mapping, hints
        self._cuts, self._known, self._memory = cuts, known, memory
        self._could_pair = functools.cache(self._is_possible)
        self._maps = iter(range(_MAPS))
        self._replay = Replay(known)
        self._value = self._replay.value
        self._backward = functools.cache(self._differentiate)
        self._their_gradients = functools.cache(lambda region: self._backward(region)(_projections(region.end)))

    def with_solutions(self, unit: Unit, by_shape: list[Option], holds: Node | None) -> list[Option]:
        """The options for a unit, which reads the reference's `holds`. Where shapes give a plain answer, it stands."""
        alignment, fitting = self._alignment, [option for option in by_shape if option.fits]
        readers = alignment.reference.reading.get(behind_views(holds), ()) if holds else None
        is_plain = fitting and _is_plain(alignment.port, unit, fitting[0])
        is_rivalled = any(_is_a_share(alignment.reference, each) and self._open(each) for each in readers or ())
        # A norm's input is often no unit's in the reference: a bias comes between, or the norm is spelt out.
        is_unopposed = readers is None or (not readers and {"scale", "shift"} <= {use.role for use in unit.uses})
        if is_plain and not is_rivalled and (is_unopposed or fitting[0].references[0] in (readers or ())):
            return by_shape
        if unit in alignment.pairer.partners or not self._open(unit):
            return by_shape
        solutions = self._remembered(unit, holds)
        sure, unsure = ([each.option for each in solutions if each.agrees == agrees] for agrees in (True, False))
        fitting = [option for option in fitting if not option.is_linked]
        if all(use.role in _SHIFTS for use in unit.uses) and not is_plain:
            return [*sure, *unsure] or by_shape  # by its shape, a bias fits the shift of any norm
        if is_plain and is_rivalled:
            return [*fitting, *(option for option in sure if option.references != fitting[0].references)]
        return [*sure, *fitting] or unsure or by_shape

    def for_the_rest(self, unit: Unit) -> list[Option]:
        """For what a unit's partner has no place for, such as a bias that the reference adds later."""
        port, partners = self._alignment.port, self._alignment.pairer.partners.get(unit, ())
        if partners and unit.kind == "linear" and not unit.bias and (earlier := self._earlier_bias(unit, partners[0])):
            return earlier
        is_open = any(port.is_trainable(use.elements.leaf) for use in self._open(unit))
        if not is_open or not partners or not all(option.fits for option in partners) or port.norm_after(unit):
            return []
        return [replace(each.option, covers_port=False) for each in self._remembered(unit, None) if each.option.way()]

    def _earlier_bias(self, unit: Unit, partner: Option) -> list[Option]:
        """As in (x + b) + f(x), where the bias is read before the layers that tell which one it is."""
        port, other = self._alignment.port, partner.reference
        if not partner.fits or not other.bias or any(self._mapping.of(elements.leaf) for elements in other.bias):
            return []
        for each in port.units[: port.units.index(unit)]:
            is_bare = each.uses and all(use.role == "shift" and self._mapping.lacks(use.elements) for use in each.uses)
            ours = [use.elements.without_repeats() for use in each.uses] if is_bare else []
            if ours and ours[0].shape == other.bias[0].shape and meet(port, each, unit):
                links = list(links_between(ours, other.bias))
                return [Option(other, way=links.copy, covers_port=False, is_solved=True, claims=False)]
        return []

    def _remembered(self, unit: Unit, holds: Node | None) -> list[Solution]:
        """Trials of other pairings pass the same unit again and again, most often with nothing changed for it."""
        candidates = [other for other in self._alignment.pairer.candidates(unit) if self._may_hold(other, unit)]
        links = (link for each in (unit, *candidates) for leaf in each.weights for link in self._mapping.of(leaf))
        key = (
            holds,
            tuple(candidates),
            len(self._cuts),
            frozenset((link.port.key, link.reference.key) for link in links),
        )
        known = self._memory.found.setdefault(unit, {})
        if key not in known and sum(not found for (held, *_), found in known.items() if held is holds) > 1:
            return []
        if key not in known:
            fewest = _FEWEST_TRIALS // 4 if len(self._alignment.diagnoses) > 2 else _FEWEST_TRIALS
            trials = max(_TRIALS >> max(len(known), self._memory.in_vain // 2), fewest)
            known[key] = self._solve(unit, candidates, trials) or self._behind_a_fault(unit, candidates)
            known[key] = known[key] or self._by_place(unit, candidates)
            self._memory.in_vain += not any(each.agrees for each in known[key])
        return known[key]

    def _may_hold(self, other: Unit, unit: Unit) -> bool:
        ours, theirs = self._open(unit), self._open(other)
        partners = {link.reference.leaf.name for use in ours for link in self._mapping.of(use.elements.leaf)}
        if all(use.role in _SHIFTS for use in ours):
            reference, paired = self._alignment.reference, self._alignment.pairer.partners.get(unit, ())
            # A layer's spare bias can only be one that is added into the same sum, not a later layer's or norm's.
            if (
                paired
                and unit.kind == "linear"
                and not (_has_a_bias(other) and any(meet(reference, other, each.reference) for each in paired))
            ):
                return False
            theirs = [use for use in theirs if use.role in _SHIFTS]
        return bool(theirs) or any(leaf.name in partners for leaf in other.weights)

    def _behind_a_fault(self, unit: Unit, candidates: list[Unit]) -> list[Solution]:
        """Some weights have no shape to be paired by. If their input is wrong already, solve on the right one."""

        def is_unusual(each: Unit) -> bool:
            is_split = len({(use.node, use.role) for use in each.uses}) < len(each.uses)
            return (
                is_split or _has_many_axes(each) or any(len(use.indices) < use.elements.leaf.size for use in each.uses)
            )

        for other in candidates[:_GUESSES] if any(use.role not in _SHIFTS for use in self._open(unit)) else ():
            ours, theirs = unit.operand, other.operand
            is_likely = (is_unusual(unit) or is_unusual(other)) and self._open(other)
            if not (is_likely and ours and theirs and ours.is_float and ours.size == theirs.size):
                continue
            for layout in layouts.likely(theirs.shape, ours.shape, self._hints)[:2]:
                solver = Solver(self._alignment, self._cuts, self._hints, self._known, self._memory)
                solver._replay.values[ours] = layout.apply(self._value(theirs), ours.shape)
                if found := solver._solve(unit, [other], _FEWEST_TRIALS):
                    return found
        return []

    def _by_place(self, unit: Unit, candidates: list[Unit]) -> list[Solution]:
        """A bias whose sum has another size than the reference's, as when a token has been selected from it."""
        ours = [use for use in self._open(unit) if use.role in _SHIFTS]
        for other in candidates:
            matches = [
                _Match(use, theirs, link, True)
                for use, theirs in itertools.product(ours, self._open(other))
                if theirs.role == use.role
                and use.elements.without_repeats().shape == theirs.elements.without_repeats().shape
                for link in links_between([use.elements.without_repeats()], [theirs.elements.without_repeats()])
            ]
            is_one_sum = len({(match.ours.site, match.theirs.site) for match in matches}) == 1
            if is_one_sum and self._is_in_place(unit, matches[0]):
                return [Solution(self._option(matches, False, other.end), False)]
        return []

    def _is_in_place(self, unit: Unit, match: _Match) -> bool:
        """Whether two biases are added to the results of two layers that are partners."""
        port, reference = self._alignment.port, self._alignment.reference
        owner = self._owner(match.theirs)
        return _has_a_bias(owner) and any(
            match.ours.site in ends_of(port, source) and match.theirs.site in ends_of(reference, other)
            for source in (unit, *port.upstream[unit])
            for option in self._alignment.pairer.partners.get(source, ())
            for other in option.references
        )

    def _owner(self, use: Use) -> Unit:
        return next(unit for unit in self._alignment.reference.using[use.elements.leaf.name] if use in unit.uses)

    def _open(self, unit: Unit) -> list[Use]:
        return [use for use in unit.uses if self._mapping.lacks(use.elements)]

    def _solve(self, unit: Unit, candidates: list[Unit], trials: int) -> list[Solution]:
        """The distinct ways to map a unit's weights, the best supported first."""
        found: dict[frozenset[object], tuple[tuple[bool, int, int], Solution]] = {}
        work = 0.0
        for ours, theirs, layout in itertools.islice(self._trials(unit, candidates), trials):
            if (work := work + ours.work + theirs.work) > _WORK:
                break
            try:
                matches = self._matches(unit, ours, theirs, layout)
                own = [match for match in matches if match.ours in unit.uses]
                agrees = bool(own) and self._agrees(ours, theirs, layout, matches)
            except (ReplayError, RuntimeError):
                continue  # an earlier fault changed a shape, or an operation has no gradient
            # Every bias of one size has the same gradient, so its values or its place must vouch for it.
            if agrees or any(match.ours.role not in _SHIFTS or self._is_in_place(unit, match) for match in own):
                key = frozenset(_identity(match.link) for match in own)
                rank = (agrees, len(own), ours.end.index if agrees else 0)
                option = self._option(own, unit.end is ours.end and agrees, theirs.end)
                if key in found:
                    option = replace(option, covers_port=option.covers_port or found[key][1].option.covers_port)
                    rank = max(rank, found[key][0])
                found[key] = rank, Solution(option, rank[0])
        fullest = [entry for key, entry in found.items() if not any(key < other for other in found)]
        return [solution for _, solution in sorted(fullest, key=lambda entry: entry[0], reverse=True)]

    def _trials(self, unit: Unit, candidates: list[Unit]) -> Iterator[tuple[Region, Region, Layout]]:
        port, reference = self._alignment.port, self._alignment.reference
        our_region = functools.cache(lambda end: Region(port, end, lambda node: node.index < unit.site.index))
        held = {cut.reference for cut in self._cuts.values()}
        their_region = functools.cache(lambda end: Region(reference, end, held.__contains__))
        our_ends, wanted = ends_of(port, unit), self._open(unit)

        def has_a_place(end: Node) -> bool:
            return any(itertools.starmap(self._could_pair, itertools.product(wanted, their_region(end).uses)))

        # The nearest ends of every candidate first, so that a short budget leaves none of them out.
        by_distance = itertools.zip_longest(*(ends_of(reference, other) for other in candidates))
        for end in dict.fromkeys(end for row in by_distance for end in row if end):
            for ours in (each for each in our_ends if each.size == end.size and has_a_place(end)):
                for layout in layouts.likely(end.shape, ours.shape, self._hints)[:3]:
                    yield our_region(ours), their_region(end), layout

    def _differentiate(self, region: Region) -> Callable[[torch.Tensor], Gradients]:
        weights = {
            leaf: self._value(leaf).where(self._mapping.linked(leaf), _UNIFORM).requires_grad_()
            for leaf in region.leaves
        }
        with torch.enable_grad():
            result = region.value(weights, self._value)

        def gradients(projections: torch.Tensor) -> Gradients:
            rows = [
                torch.autograd.grad(result, [*weights.values()], each, retain_graph=True, materialize_grads=True)
                for each in projections
            ]
            return {
                leaf: torch.stack([row[n].to_dense().flatten() for row in rows], 1) for n, leaf in enumerate(weights)
            }

        return gradients

    def _matches(self, unit: Unit, ours: Region, theirs: Region, layout: Layout) -> list[_Match]:
        projections = torch.stack([layout.apply(each, ours.end.shape) for each in _projections(theirs.end)])
        gradients = self._backward(ours)(projections) | self._their_gradients(theirs)
        taken = {leaf: self._mapping.linked(leaf).flatten().clone() for leaf in gradients}
        found: list[_Match] = []
        for use, other in itertools.product(sorted(ours.uses, key=lambda use: use not in unit.uses), theirs.uses):
            if use not in unit.uses and not any(match.ours in unit.uses for match in found):
                break  # the other units' weights matter only to the values of a region that this one has a place in
            for link in self._links(use, other, gradients) if self._could_pair(use, other) else ():
                sides = [(taken[elements.leaf], elements.listed()) for elements in (link.port, link.reference)]
                is_new = not any(bool(mask[positions].any()) for mask, positions in sides)
                if is_new or _identity(link) in map(_identity, self._mapping.of(link.port.leaf)):
                    found.append(_Match(use, other, link, is_new))
                    for mask, positions in sides:
                        mask[positions] = True
                    break
        return [match for match in found if len(unit.pieces) > 1 or not self._is_other_size(match, found)]

    def _is_possible(self, ours: Use, theirs: Use) -> bool:
        """A shift is never a factor; and a weight that has its partner can only be read there again."""
        if (ours.role in _SHIFTS) != (theirs.role in _SHIFTS) and "other" not in (ours.role, theirs.role):
            return False
        if any(link.reference.leaf.name == theirs.elements.leaf.name for link in self._mapping.of(ours.elements.leaf)):
            return True
        return self._mapping.lacks(ours.elements) and self._mapping.lacks(theirs.elements)

    def _links(self, ours: Use, theirs: Use, gradients: Gradients) -> Iterator[Link]:
        port, reference = self._alignment.port, self._alignment.reference
        left, right = ours.elements.leaf, theirs.elements.leaf
        # Its rows are never all read, and those of tables that are summed have equal gradients.
        is_table = any(
            use.site.kind == "move" or use.site.inputs[0] in side.graph.masks
            for side, use in ((port, ours), (reference, theirs))
        )
        blocks = functools.cache(lambda: (blocks_of(port, ours), blocks_of(reference, theirs)))
        for rank, rows in enumerate(
            equal_rows(gradients[left][ours.indices], gradients[right][theirs.indices], _TOLERANCE)
        ):
            if next(self._maps, None) is None or (rank > 3 and not is_table):
                return
            here, there = ours.indices[rows[0]], theirs.indices[rows[1]]
            for own, other in strided_views(blocks()[0], here, blocks()[1], there, not is_table):
                if relative_error(gradients[left][own.listed()], gradients[right][other.listed()]) <= _TOLERANCE:
                    yield Link(own, other, offset=theirs.offset - ours.offset)

    def _is_other_size(self, match: _Match, found: list[_Match]) -> bool:
        """A weight that holds one other weight and something more has the wrong shape; it is not a stack.

        The other parts of a table may be read much later, so tables are judged once all is paired.
        """
        sides = ((self._alignment.port, match.link.port), (self._alignment.reference, match.link.reference))
        is_fused = len(self._owner(match.theirs).pieces) > 1
        return (
            match.ours.site.kind != "move"
            and not is_fused
            and any(
                elements.positions.numel() < elements.leaf.size
                and len(side.reads_of[elements.leaf]) == 1
                and not self._mapping.of(elements.leaf)
                and sum(elements.leaf in (each.link.port.leaf, each.link.reference.leaf) for each in found) == 1
                for side, elements in sides
            )
        )

    def _agrees(self, ours: Region, theirs: Region, layout: Layout, matches: list[_Match]) -> bool:
        weights = {leaf: self._value(leaf).clone(memory_format=torch.contiguous_format) for leaf in ours.leaves}
        for link in (match.link for match in matches):
            values = link.reference.read(self._value(link.reference.leaf)) + link.offset
            weights[link.port.leaf].view(-1)[link.port.listed()] = values
        expected = layout.apply(self._value(theirs.end), ours.end.shape)
        return relative_error(ours.value(weights, self._value), expected) <= _TOLERANCE

    def _option(self, matches: list[_Match], is_whole: bool, end: Node) -> Option:
        links = [match.link for match in matches if match.is_new]
        others = tuple(dict.fromkeys(self._owner(each.theirs) for each in matches))
        is_anchor = is_whole and [other.end for other in others] == [end]
        roles = {each.theirs.role for each in matches}
        claims = "kernel" in roles or all(other.kind != "linear" for other in others)
        return Option(others[0], way=lambda: links, covers_port=is_anchor, family=others, is_solved=True, claims=claims)


def _is_plain(port: Structure, unit: Unit, option: Option) -> bool:
    if option.is_linked or option.is_baked:
        return option.is_baked
    if any(sum(elements.is_view for elements in each.kernel) > 1 for each in (unit, option.reference)):
        return False  # a kernel that is a sum of weights, such as a mean and its noise
    if unit.kind == "linear":
        return not _has_many_axes(unit) and not _is_a_share(port, unit)
    ours, theirs = (
        {(use.role, len(use.indices), use.elements.leaf.size) for use in each.uses} for each in (unit, option.reference)
    )
    return ours == theirs


def _has_a_bias(unit: Unit) -> bool:
    """As against the shift of a norm, which comes with or after its scale."""
    first = [use for use in unit.uses if use.site is unit.site]
    return unit.kind == "linear" or all(use.role in _SHIFTS for use in first)


def _has_many_axes(unit: Unit) -> bool:
    """A kernel with three axes or more can be read as a matrix in several ways."""
    return unit.site.kind == "matmul" and any(sum(n > 1 for n in elements.leaf.shape) > 2 for elements in unit.kernel)


def _is_a_share(side: Structure, unit: Unit) -> bool:
    """One of several bare products of a tensor, or of its parts, that are joined or summed at once into one layer."""
    beside = side.reading.get(behind_views(unit.operand), []) if unit.operand and not unit.bias else []
    beside = [each for each in beside if each.kind == "linear" and not each.bias and each is not unit]
    joins = {node for node in ends_of(side, unit) if node.op in ("cat", "add")} if beside else set()
    return any(not joins.isdisjoint(ends_of(side, each)) for each in beside)


def _projections(end: Node) -> torch.Tensor:
    return torch.randn((_PROJECTIONS, *end.shape), generator=torch.Generator().manual_seed(math.prod(end.shape)))


def _identity(link: Link) -> object:
    """Equal for two links that pair the same elements, in whatever shape."""
    ours, theirs = (elements.listed().flatten().double() for elements in (link.port, link.reference))
    return link.port.leaf.name, link.reference.leaf.name, len(ours), int(((ours + 1) * (theirs + 1) % 65521).sum())
