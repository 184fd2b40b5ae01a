"""Which of the reference's units a unit of the port may stand for. Values settle it later; this only ranks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from portproof.ir.node import Node, ancestry
from portproof.mapping.baking import FoldableLayer, baked
from portproof.mapping.elements import Elements, behind_views
from portproof.mapping.families import families
from portproof.mapping.likeness import fused_position, likeness
from portproof.mapping.linking import Linker, Way, kernels_fit, matched_leaves, row_count
from portproof.mapping.loops import Cell
from portproof.mapping.mapping import WeightMapping
from portproof.mapping.matching import Cut
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit, comparable

WHOLE = -1  # in place of a piece's number
# An edit distance over the next few units decides between an extra, a missing and a misshapen layer.
_LOOKAHEAD = 5
_LEFT_OUT = {"linear": 1.0, "cell": 1.0, "affine": 0.55, "random": 0.3}
_MISFIT = {"linear": 0.9, "cell": 0.9, "affine": 0.5, "random": 0.2}
_FAR = 1.2  # past one layer that has no partner yet, the inputs of the next ones are not known
_NEVER = 100.0


@dataclass(frozen=True)
class Option:
    reference: Unit
    piece: int = WHOLE  # the reference's
    way: Way = list
    fits: bool = True
    covers_port: bool = True  # false if it pairs one piece of the port's unit
    is_linked: bool = False  # the weights were paired at an earlier use
    family: tuple[Unit, ...] = ()  # the layers of either side that together are the other side's one
    is_solved: bool = False  # found from gradients, not from the two units' shapes
    is_baked: bool = False
    claims: bool = True  # false if it takes only a bias, and leaves the reference's kernel to another unit

    @property
    def references(self) -> tuple[Unit, ...]:
        return tuple(unit for unit in self.family if unit.site.side == "reference") or (self.reference,)

    @property
    def members(self) -> tuple[Unit, ...]:
        """The port's units that are paired together, if there are several."""
        return tuple(unit for unit in self.family if unit.site.side == "port")

    @property
    def is_anchor(self) -> bool:
        """Whether the two units' results should be equal."""
        return self.piece == WHOLE and self.covers_port and self.reference.kind != "cell"


@dataclass
class Pairer:
    port: Structure
    reference: Structure
    forced: Mapping[str, Sequence[str]]  # [pairs]: a layer of the port, and its layers of the reference
    inference: bool = False  # the port need not learn, so it may have norms folded in
    partners: dict[Unit, list[Option]] = field(default_factory=dict)
    takers: dict[Unit, list[tuple[Unit, int]]] = field(default_factory=dict)
    _costs: dict[tuple[Unit | None, Unit | None, int], float] = field(default_factory=dict)

    def take(self, unit: Unit, option: Option) -> None:
        for member in option.members or (unit,):
            self.partners.setdefault(member, []).append(option)
        for other in option.references if option.claims else ():
            self.takers.setdefault(other, []).append((unit, option.piece))

    def release(self, unit: Unit) -> None:
        for option in () if self._was_paired_with_family(unit) else self.partners.pop(unit, ()):
            for member in option.members[1:]:
                del self.partners[member]
            for other in option.references if option.claims else ():
                self.takers[other].remove((unit, option.piece))

    def mark_leftovers(self, mapping: WeightMapping) -> None:
        """Once all is paired: a table with rows to spare is no merger of tables, but one of the wrong size."""
        for unit, options in self.partners.items():
            if unit.site.kind == "move" and options[0].is_solved:
                links = options[0].way()
                ours = [link.port.leaf for link in links if len(mapping.of(link.port.leaf)) == 1]
                theirs = [link.reference.leaf for link in links]
                if any(mapping.lacks(Elements.whole(leaf)) for leaf in (*ours, *theirs)):
                    options[0] = replace(options[0], fits=False)

    def crossed(self) -> list[Unit]:
        """Layers of both sides that have no partner although they fit each other: their neighbours may be mistaken."""
        ours = [unit for unit in self.port.units if unit.kind == "linear" and unit not in self.partners]
        theirs = [other for other in self.reference.units if other.kind == "linear" and not self.takers.get(other)]
        pairs = (pair for pair in itertools.product(ours, theirs) if not self._mismatch(*pair))
        return list(dict.fromkeys(unit for pair in pairs for unit in pair))

    def _was_paired_with_family(self, unit: Unit) -> bool:
        return any(unit in option.members[1:] for option in self.partners.get(unit, ()))

    def is_free(self, other: Unit) -> bool:
        taken = [piece for _, piece in self.takers.get(other, ())]
        return WHOLE not in taken and len(taken) < len(other.pieces)

    def options(self, unit: Unit, piece: int, linker: Linker, holds: Node | None) -> list[Option]:
        """`holds` is the reference's tensor that the unit is known to read, if any."""
        if self._was_paired_with_family(unit):
            return []
        near = self._nearby(unit)
        readers = self.reference.reading.get(behind_views(holds), []) if holds else []
        if linked := self._linked_partners(unit, piece, linker):
            return self._instances(unit, linked, near, readers, linker)
        wanted = self.forced.get(self.port.name(unit))
        if wanted:
            near = {other: 0.0 for other in self.reference.units if self.reference.name(other) in wanted}
            readers = []
        near |= dict.fromkeys(readers, 0.0)
        near_and_open = [other for other in near if self._is_open(other, unit)]
        ways = {other: self._ways(unit, piece, other, linker) for other in near_and_open}
        ways = {other: found for other, found in ways.items() if found}
        sure = [other for other in ways if (other in readers or wanted) and ways[other][0].fits]
        if len(sure) == 1 and not wanted and self._is_doubled(unit, sure[0]):
            return []
        if not sure and not wanted and self._is_in_the_way(unit, readers):
            return []
        rivals = sure or self._by_structure(unit, {other: near[other] for other in ways}, near)
        ranked = [option for other in rivals for option in ways[other]]
        if len(ranked) > 1:
            ranked.sort(key=lambda option: self._unlikeness(unit, piece, option))
        joint = [option for other in near_and_open for option in self._joint(unit, piece, other, linker.tracer.cuts)]
        joint.sort(key=lambda option: (near[option.reference], self._unlikeness(unit, piece, option)))
        if joint and not sure:
            nearest = near[joint[0].reference]
            ranked = [option for option in ranked if option.fits and near[option.references[0]] <= nearest]
        # A family of the reference is offered once, by its nearest member.
        first = {option.references: option.reference for option in reversed(joint)}
        return [*ranked, *(option for option in joint if first[option.references] is option.reference)]

    def candidates(self, unit: Unit) -> list[Unit]:
        """The reference's units that may hold this one's weights in any form, the nearest first."""
        sources = (unit, *self.port.upstream[unit])
        paired = [other for each in sources for option in self.partners.get(each, ()) for other in option.references]
        reached = max((other.site.index for other in paired), default=-1)
        earlier = (other for other in self.reference.units if other.kind == "affine" and other.site.index < reached)
        passed_over = [other for other in earlier if self.is_free(other)][-2:]  # as the bias of (x + b) + f(x) is
        near = dict.fromkeys(passed_over, 1.0) | self._nearby(unit) | dict.fromkeys(paired, -1.0)
        wanted = self.forced.get(self.port.name(unit))
        if wanted:
            return [other for other in self.reference.units if self.reference.name(other) in wanted]
        return sorted((other for other in near if near[other] < _FAR), key=lambda o: (near[o], not self.is_free(o)))

    def _joint(self, unit: Unit, piece: int, other: Unit, cuts: Mapping[Node, Cut]) -> Iterator[Option]:
        """The pairings in which one of the two is the first of several layers that together make the other."""
        if not unit.kind == other.kind == "linear" or not self._mismatch(unit, other):
            return
        taken = [number for _, number in self.takers.get(other, ())]
        for family in families(self.port, unit):
            is_new = family.members[0] is unit and not any(map(self.partners.get, family.members))
            for number, rows in enumerate(other.pieces):
                if is_new and number not in taken and family.makes_up(other, rows):
                    part = number if len(other.pieces) > 1 else WHOLE
                    for way in family.ways(other, rows, cuts):
                        yield Option(other, part, way, covers_port=False, family=family.members)
        for family in families(self.reference, other):
            is_new = not any(map(self.takers.get, family.members))
            if is_new and family.makes_up(unit, unit.pieces[piece]):
                for way in family.ways(unit, unit.pieces[piece], cuts):
                    yield Option(other, WHOLE, way, covers_port=False, family=family.members)

    def _is_in_the_way(self, unit: Unit, readers: list[Unit]) -> bool:
        """A norm before a block that the reference feeds directly. Along the skip, the block's own would seem next."""
        following = self.port.downstream[unit][:1] if unit.kind == "affine" else []
        fed = [other for other in readers if other.kind == "linear" and self.is_free(other)]
        return len(fed) > 1 and any(not self._mismatch(each, other) for each in following for other in fed)

    def _is_doubled(self, unit: Unit, other: Unit) -> bool:
        """Two norms in a row where the reference has one: the first may belong further back."""
        ours, theirs = self.port.downstream[unit][:1], self.reference.downstream[other][:1]
        is_followed = any(each.kind == "affine" and not self._mismatch(each, other) for each in ours)
        is_alike = any(set(each.leaves.values()) == set(unit.leaves.values()) for each in ours)
        is_stray = is_followed and self._was_skipped(unit)
        return (
            unit.kind == "affine"
            and is_followed
            and is_alike
            and is_stray
            and all(each.kind != "affine" for each in theirs)
        )

    def _was_skipped(self, unit: Unit) -> bool:
        """Whether the port passed over a unit of the reference like this one, shortly before."""
        sources = [option.reference for source in self.port.upstream[unit] for option in self.partners.get(source, ())]
        for _ in range(3):
            sources = [earlier for other in sources for earlier in self.reference.upstream[other][:1]]
            if any(self.is_free(other) and not self._mismatch(unit, other) for other in sources):
                return True
        return False

    def _is_open(self, other: Unit, unit: Unit) -> bool:
        name = self.reference.name(other)
        promised = [layer for layer, names in self.forced.items() if name in names]
        return self.is_free(other) and (not promised or self.port.name(unit) in promised)

    def _linked_partners(self, unit: Unit, piece: int, linker: Linker) -> list[Unit]:
        if unit.kernel:
            rows = (elements.arranged(lambda positions: positions[unit.pieces[piece]][-1:]) for elements in unit.kernel)
            holding = (each for each in rows if each.is_view or int(each.positions.reshape(-1)[-1]) >= 0)
            elements = next(holding, unit.kernel[0])
            links = linker.mapping.of(elements.leaf)
            if any(link.port.positions.numel() < elements.leaf.size for link in links):
                # Not the first row, which an embedding's padding may leave unpaired.
                last = int(elements.listed().reshape(-1)[-1])
                links = [link for link in links if bool((link.port.listed() == last).any())]
        else:
            links = [link for leaf in unit.weights for link in linker.mapping.of(leaf)]
            if all(link.is_given for link in links) and not all(map(linker.mapping.of, unit.weights)):
                return []  # the user has mapped a part of it
        names = dict.fromkeys(link.reference.leaf.name for link in links if link.role in ("same", "computed"))
        return list(dict.fromkeys(other for name in names for other in self.reference.using.get(name, ())))

    def _instances(
        self, unit: Unit, linked: list[Unit], near: dict[Unit, float], readers: list[Unit], linker: Linker
    ) -> list[Option]:
        """The weights are paired already; this picks among the places where the reference uses them."""

        def is_open(other: Unit) -> bool:
            takers = [taker for taker, _ in self.takers.get(other, ()) if taker is not unit]
            return other.kind == "cell" or all(_part(taker) != _part(unit) for taker in takers)

        free = [other for other in linked if other.kind == unit.kind and is_open(other)]
        if not free:
            fitting = [other for other in readers if self.is_free(other) and self._mismatch(unit, other) == 0]
            return [Option(other, is_linked=True) for other in fitting[:1]]
        best = min(free, key=lambda other: (other not in readers, near.get(other, _NEVER), other.site.index))
        is_whole = not unit.kernel or unit.kernel[0].shape[0] == best.kernel[0].shape[0]
        is_whole = is_whole and len(unit.pieces) == len(best.pieces) == 1
        way = functools.partial(linker.bias, unit, best) if is_whole else list
        return [Option(best, WHOLE if len(best.pieces) == 1 else 0, way, covers_port=is_whole, is_linked=True)]

    def _nearby(self, unit: Unit) -> dict[Unit, float]:
        """The reference's units that follow the partners of this one's sources, and what reaching each skips."""
        sources, partners = list(self.port.upstream[unit]), []
        for source in sources:
            found = [other for option in self.partners.get(source, ()) for other in option.references]
            partners += found
            if not found and len(sources) < 24:
                sources += [earlier for earlier in self.port.upstream[source] if earlier not in sources]
        frontier = [other for partner in partners for other in self.reference.downstream[partner]]
        if not partners or any(not self.port.upstream[source] for source in sources if source not in self.partners):
            frontier += [other for other in self.reference.units if not self.reference.upstream[other]]
        near = dict.fromkeys(frontier, 0.0)
        # The keys and values that belong with a query, where the reference takes them from further back.
        for taken in (other for other in frontier if other.kind == "linear" and self.takers.get(other)):
            merged = (
                other for later in self.reference.downstream[taken][:1] for other in self.reference.upstream[later]
            )
            near |= {o: 0.1 for o in merged if o not in near and self.is_free(o) and _is_alike(o, taken)}
        for _ in range(6):
            onward = {}
            for other in frontier[:12]:
                skip = _LEFT_OUT[other.kind] if self.is_free(other) else 0.1
                for later in self.reference.downstream[other][:6]:
                    if near[other] + skip < near.get(later, _NEVER):
                        near[later] = onward[later] = near[other] + skip
            frontier = list(onward)
        return near

    def _ways(self, unit: Unit, piece: int, other: Unit, linker: Linker) -> list[Option]:
        mismatch = self._mismatch(unit, other)
        if mismatch >= _NEVER:
            return []
        if mismatch:
            return [] if piece or self.takers.get(other) else [Option(other, fits=False)]
        if isinstance(unit, Cell) and isinstance(other, Cell):
            return [Option(other, way=way) for way in linker.cell(unit, other)]
        if unit.kind != "linear":
            return self._baked(unit, other, [list]) or [Option(other, way=way) for way in linker.leaves(unit, other)]
        pair = comparable(unit, other)
        ours, theirs = ([row_count(each, rows) for rows in each.pieces] for each in pair)
        if sum(ours) == sum(theirs) and (sorted(ours) != sorted(theirs) or len(ours) == 1):
            ways = linker.linear(pair[0], slice(None), pair[1], slice(None))
            options = self._baked(unit, other, ways) or [Option(other, way=way) for way in ways]
            return [] if piece or self.takers.get(other) else options
        taken = [number for _, number in self.takers.get(other, ())]
        return [
            Option(other, number if len(theirs) > 1 else WHOLE, way, covers_port=len(ours) == 1)
            for number, rows in enumerate(other.pieces)
            if theirs[number] == ours[piece] and number not in taken
            for way in linker.linear(pair[0], unit.pieces[piece], pair[1], rows)
        ]

    def _baked(self, unit: Unit, other: Unit, ways: list[Way]) -> list[Option]:
        if not self.inference:
            return []
        ours, theirs = FoldableLayer.starting_with(self.port, unit), FoldableLayer.starting_with(self.reference, other)
        if ours is None or theirs is None or ours.form == theirs.form:
            return []
        bake, both = functools.partial(baked, ours, theirs), (*ours.units, *theirs.units)
        return [Option(theirs.units[-1], way=functools.partial(bake, way), family=both, is_baked=True) for way in ways]

    def _mismatch(self, unit: Unit, other: Unit) -> float:
        if unit.kind != other.kind:
            return _NEVER
        if isinstance(unit, Cell) and isinstance(other, Cell):
            fits = unit.dimensions == other.dimensions
        elif unit.kind == "linear":
            unit, other = comparable(unit, other)
            ours, theirs = ({row_count(each, rows) for rows in (slice(None), *each.pieces)} for each in (unit, other))
            fits = bool(ours & theirs) and kernels_fit(unit, other)
            if not fits and (unit.site.kind != other.site.kind or _is_lookup(unit) != _is_lookup(other)):
                return _NEVER
        else:
            fits = bool(matched_leaves(unit, other))
            is_constant = unit.kind == "affine" and not any(map(self.port.is_trainable, unit.leaves))
            if not fits and (is_constant or set(unit.leaves.values()).isdisjoint(other.leaves.values())):
                return _NEVER
        return 0.0 if fits else _MISFIT[unit.kind]

    def _by_structure(self, unit: Unit, candidates: dict[Unit, float], near: dict[Unit, float]) -> list[Unit]:
        candidates = {o: max(skip, self._leap(unit, o, near)) for o, skip in candidates.items()}
        costs = {
            other: skip + self._mismatch(unit, other) + self._onward(unit, other, _LOOKAHEAD) + self._apart(unit, other)
            for other, skip in candidates.items()
        }
        following = next(iter(self.port.downstream[unit]), None)
        frontier: list[Unit | None] = [other for other, skip in near.items() if skip < 0.25 and self.is_free(other)]
        as_extra = _LEFT_OUT[unit.kind] + min(self._cost(following, o, _LOOKAHEAD) for o in frontier or [None])
        if not costs or min(costs.values()) > as_extra + 0.15:
            return []
        best = min(costs, key=costs.__getitem__)
        beside = [
            o for o in costs if candidates[o] <= candidates[best] and self._apart(unit, o) <= self._apart(unit, best)
        ]
        alike = [other for other in beside if not self._mismatch(unit, other)]
        return sorted({best, *alike}, key=lambda other: (costs[other], other.site.index))

    def _leap(self, unit: Unit, other: Unit, near: Mapping[Unit, float]) -> float:
        """Along a skip, `other` seems next however many layers before it have no partners yet. This is their cost."""
        options = (option for source in self.port.upstream[unit] for option in self.partners.get(source, ()))
        reached = max((option.reference.site.index for option in options), default=other.site.index)
        between = ancestry(other.site.inputs, lambda node: node.index <= reached)[0]
        passed = (each for node in between for each in self.reference.starting_at.get(node, ()))
        free = [each for each in passed if each.kind == "linear" and self.is_free(each)]
        rivals = [near[each] + _LEFT_OUT["linear"] for each in free if each in near and not self._mismatch(unit, each)]
        return max([_FAR * (len(free) > 1), *rivals])

    def _apart(self, unit: Unit, other: Unit) -> float:
        """Small, and zero if the two units' nearest sources are partners."""
        ours = {option.reference for source in self.port.upstream[unit] for option in self.partners.get(source, ())}
        theirs = set(self.reference.upstream[other])
        return 0.1 * len(ours ^ theirs) / max(len(ours | theirs), 1)

    def _onward(self, unit: Unit, other: Unit, depth: int) -> float:
        following = next(iter(self.port.downstream[unit]), None)
        later: list[Unit | None] = [*self.reference.downstream[other][:3]]
        return min(self._cost(following, each, depth - 1) for each in later or [None])

    def _cost(self, unit: Unit | None, other: Unit | None, depth: int) -> float:
        if depth <= 0 or (unit is None and other is None):
            return 0.0
        if (unit, other, depth) not in self._costs:
            costs = []
            if unit is not None:
                following = next(iter(self.port.downstream[unit]), None)
                costs.append(_LEFT_OUT[unit.kind] + self._cost(following, other, depth - 1))
            if other is not None:
                later: list[Unit | None] = [*self.reference.downstream[other][:3]]
                costs.append(_LEFT_OUT[other.kind] + min(self._cost(unit, each, depth - 1) for each in later or [None]))
            if unit is not None and other is not None and (mismatch := self._mismatch(unit, other)) < _NEVER:
                costs.append(mismatch + self._onward(unit, other, depth))
            self._costs[unit, other, depth] = min(costs)
        return self._costs[unit, other, depth]

    def _unlikeness(self, unit: Unit, piece: int, option: Option) -> float:
        """Orders the trials among units that all match so far: what follows them, then their names."""
        other = option.references[0] if option.is_baked else option.reference
        if option.piece != WHOLE or len(unit.pieces) > 1:
            ours = piece if len(unit.pieces) > 1 else fused_position(self.port.name(unit))
            theirs = option.piece if option.piece != WHOLE else fused_position(self.reference.name(other))
            return float(ours != theirs) + 1e-7 * other.site.index
        alike = likeness(self.port, unit, self.reference, other)
        return self._onward(unit, other, _LOOKAHEAD) + self._apart(unit, other) - alike


def _part(unit: Unit) -> object:
    return unit.kernel[0].key if unit.kernel else unit.weights[:1]


def _is_lookup(unit: Unit) -> bool:
    return unit.site.kind == "move"


def _is_alike(unit: Unit, other: Unit) -> bool:
    return unit.kind == "linear" and unit.kernel[0].shape == other.kernel[0].shape
