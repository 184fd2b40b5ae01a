"""Units that all match alone (query, key and value; twin heads), and the trials that tell them apart."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from portproof.mapping.pairing import Option
from portproof.mapping.units import Unit

TRIALS = 60  # other pairings that are tried at one failure
AGAIN = 8  # at a line where they have all failed before, and so where there is a fault
LATEST = 6  # and how many of the latest choices they may change

Piece = tuple[Unit, int]


@dataclass(frozen=True, eq=False)
class Choice:
    unit: Unit
    piece: int
    count: int  # of options
    taken: Piece
    rivals: frozenset[Piece]


class Ties:
    def __init__(self) -> None:
        self._ranks: dict[Piece, int] = {}  # which option to take, where not the first
        self._tied: dict[Piece, Choice] = {}
        # Two faults may each be cleared by the pairing that shows the other, so none is returned to.
        self._adopted: set[frozenset[tuple[Piece, int]]] = {frozenset()}
        self._faulty: set[object] = set()

    def choose(self, unit: Unit, piece: int, options: Sequence[Option]) -> tuple[Option, Choice]:
        option = options[min(self._ranks.get((unit, piece), 0), len(options) - 1)]
        taken = (option.reference, option.piece)
        # The last of several tied units has no choice left, but is as much in doubt as the others.
        earlier = (each.rivals for each in self._tied.values() if taken in each.rivals)
        rivals = frozenset((each.reference, each.piece) for each in options).union(*earlier)
        choice = Choice(unit, piece, len(options), taken, rivals)
        if len(rivals) > 1:
            self._tied[unit, piece] = choice
        return option, choice

    def forget(self, unit: Unit) -> None:
        for piece in range(2 * len(unit.pieces) + 1):
            self._tied.pop((unit, piece), None)

    def open_for(self, doubtful: Collection[Choice]) -> list[Choice]:
        """The choices that could have gone another way for any of these, the latest first."""
        taken = {choice.taken for choice in doubtful}
        siblings = {choice for choice in self._tied.values() if not taken.isdisjoint(choice.rivals)}
        choices = [choice for choice in siblings.union(doubtful) if choice.count > 1]
        return sorted(choices, key=lambda choice: (-choice.unit.site.index, choice.piece))[:LATEST]

    def settle(self, choices: Sequence[Choice], works: Callable[[], bool], line: object) -> bool:
        """Keep the first other combination that works; if none does, the present one."""
        kept, trials = self._ranks, AGAIN if line in self._faulty else TRIALS
        for steps in itertools.islice(_other_ranks([choice.count for choice in choices]), trials):
            # Counted from the present ranks, so that what earlier trials settled changes last.
            self._ranks = kept | {
                (each.unit, each.piece): (kept.get((each.unit, each.piece), 0) + step) % each.count
                for each, step in zip(choices, steps, strict=True)
            }
            combination = frozenset(item for item in self._ranks.items() if item[1])
            if combination not in self._adopted and works():
                self._adopted.add(combination)
                return True
        self._ranks = kept
        self._faulty.add(line)
        return False


def untried(choices: Sequence[Choice]) -> list[Unit]:
    """The tied units, if they have more pairings than the trials cover."""
    tied = [choice for choice in choices if len(choice.rivals) > 1]
    counts = [min(choice.count, len(choice.rivals)) for choice in tied]
    return [choice.unit for choice in tied] if math.prod(counts) > TRIALS else []


def unconfirmed(choices: frozenset[Choice], confirmed: Unit | None) -> frozenset[Choice]:
    """A layer that agrees confirms the choices before it, once all their rivals have merged."""
    merged = {choice.taken for choice in choices if choice.unit is not confirmed}
    contested = {rival for choice in choices if not choice.rivals <= merged for rival in choice.rivals}
    return frozenset(choice for choice in choices if choice.unit is confirmed or choice.taken in contested)


def _other_ranks(counts: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Every combination of ranks but the first, those nearest to it first."""

    def adding_to(total: int, rest: Sequence[int]) -> Iterator[tuple[int, ...]]:
        if not rest:
            yield from [()] if total == 0 else []
            return
        for rank in range(min(total, rest[0] - 1), -1, -1):
            yield from ((rank, *others) for others in adding_to(total - rank, rest[1:]))

    for total in range(1, sum(counts) - len(counts) + 1):
        yield from adding_to(total, counts)
