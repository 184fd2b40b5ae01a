"""Which of the user's lines a diagnosis points at, on both sides."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Iterator, Sequence

from portproof.ir.lines import interleaved, places_of, user_call
from portproof.ir.node import Node, ancestry
from portproof.ir.place import Place
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis


def where(diagnosis: Diagnosis) -> tuple[Place, ...]:
    if diagnosis.places:
        return diagnosis.places
    if diagnosis.line == "between" and len(diagnosis.blamed) == 2:
        return interleaved([*_between(*diagnosis.blamed), *map(user_call, diagnosis.blamed)])
    lists = list(dict.fromkeys(places_of(node, diagnosis.line) for node in diagnosis.blamed))
    return interleaved(lists[:3])


def reference_where(diagnosis: Diagnosis, alignment: Alignment) -> tuple[Place, ...]:
    """Its counterparts' lines, the last first; or else those of what stands where the blamed nodes do."""
    nodes = [*reversed(diagnosis.counterparts)]
    for node in (*diagnosis.blamed, diagnosis.end) if not any(node.origin.places for node in nodes) else ():
        unit = alignment.port.owner.get(node) if node else None
        nodes += [option.reference.site for option in alignment.pairer.partners.get(unit, ())] if unit else []
        nodes += [alignment.cuts[node].reference] if node in alignment.cuts else []
        nodes += [goal.reference for goal in alignment.goals if goal.end is node]
    own = [place for node in nodes for place in node.origin.built_at[: node.origin.stock] + node.origin.places[:1]]
    earlier = (node.origin.places[:1] for node in ancestry(nodes, lambda node: bool(node.origin.places))[1])
    return tuple(dict.fromkeys(own or itertools.chain(*earlier)))[:3]


def _between(before: Node, after: Node) -> list[Sequence[Place]]:
    """What is left out belongs in the function that calls both neighbours."""
    stacks = [list(node.origin.places) for node in (after, before)]
    while all(stacks) and stacks[0][-1] == stacks[1][-1]:
        shared = [stack.pop() for stack in stacks][:1]
        if not all(stacks):
            return [(*node.origin.built_at[:1], *shared) if node.origin.stock else shared for node in (after, before)]
    return [stacks[0][::-1], [*stacks[1][::-1][:1], *_returns_after(stacks[1]), *stacks[1][::-1][1:]]]


def _returns_after(stack: Sequence[Place]) -> Iterator[Place]:
    """`return y` for `return x + y` runs no operation, and so is on no stack."""
    for place in reversed(stack):
        following = (line for line in range(place.line, place.line + 4) if _is_return(place.file, line))
        if (line := next(following, place.line)) != place.line:
            yield Place(place.file, line, place.library)
            return


def returning(node: Node) -> tuple[Place, ...]:
    """The next `return` of each function that was running when this node was made, the outermost first."""
    stack = [place for place in reversed(node.origin.places) if not place.library]
    lines = [next((n for n in range(p.line, p.line + 40) if _is_return(p.file, n)), p.line) for p in stack]
    return tuple(Place(place.file, line) for place, line in zip(stack, lines, strict=True))


def _is_return(file: str, line: int) -> bool:
    return linecache.getline(file, line).lstrip().startswith("return ")
