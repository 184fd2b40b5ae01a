"""The lines of the user's code that stand for a node."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from portproof.ir.node import Node
from portproof.ir.place import Place

MAX_PLACES = 8


def interleaved(lists: Iterable[Sequence[Place]]) -> tuple[Place, ...]:
    """Each list's likeliest line first; then one line of a library, if any is involved."""
    lists = list(lists)
    rows = itertools.zip_longest(*([place for place in places if not place.library] for places in lists))
    own = list(dict.fromkeys(place for row in rows for place in row if place))[:MAX_PLACES]
    return (*own, *itertools.islice((place for places in lists for place in places if place.library), 1))


def places_of(node: Node, line: str = "setting") -> tuple[Place, ...]:
    origin = node.origin
    if origin.made_at:
        return origin.made_at
    if origin.stock and line == "setting":
        return (*origin.built_at[:2], *origin.places[:1], *origin.built_at[2:], *origin.places[1:])
    if origin.stock or line == "setting":
        return (*origin.places[:2], *origin.built_at[:1], *origin.places[2:], *origin.built_at[1:])
    return (*origin.places, *user_call(node))


def user_call(node: Node) -> tuple[Place, ...]:
    """A library's model runs with no line of the user's on the stack; the line that made it stands in."""
    return () if any(not place.library for place in node.origin.places) else node.origin.built_at
