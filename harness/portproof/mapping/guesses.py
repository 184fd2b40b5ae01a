"""The last proposal: the weights that dataflow has left over, paired by their shapes and their order.

It serves where no tensor around a layer is the same on both sides, as when experts get only their own tokens.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from portproof.ir.node import Node, ancestry
from portproof.mapping import doubt
from portproof.mapping.alignment import Alignment
from portproof.mapping.elements import Elements
from portproof.mapping.mapping import Link

_MOST = 6  # guesses, each of which costs a sweep
_Group = tuple[Sequence[Node], Sequence[Node]]  # the port's weights and the reference's; one side has only one


def guesses(alignment: Alignment) -> Iterator[list[Link]]:
    """Layers of one shape are laid out alike, so a guess is one way for each shape."""
    groups = _groups(*(doubt.left_over(alignment, side) for side in (alignment.port, alignment.reference)))
    ways: dict[object, list[list[list[Link]]]] = {}
    for group in groups:
        ways.setdefault(tuple(tuple(leaf.shape for leaf in side) for side in group), []).append(list(_ways(*group)))
    by_shape = [list(zip(*each, strict=True)) for each in ways.values()]
    for choice in itertools.islice(itertools.product(*by_shape), _MOST if groups else 0):
        yield [link for shape in choice for links in shape for link in links]


def is_confirmed(alignment: Alignment, links: Sequence[Link]) -> bool:
    """Whether values agree behind every guessed weight."""
    guessed = {link.port.leaf.name for link in links}
    ends = [each.end for each in alignment.diagnoses if each.end]
    failing = [ancestry(end.inputs, lambda node: node in alignment.cuts)[0] for end in ends]
    return not alignment.unexamined and all(node.name not in guessed for nodes in failing for node in nodes)


def _groups(ours: list[Node], theirs: list[Node]) -> list[_Group]:
    """Nothing, unless every weight finds a place."""
    groups: list[_Group] = []
    while ours and theirs:
        runs = [([ours[0]], some) for some in _runs(ours[0], theirs)]
        runs += [(some, [theirs[0]]) for some in _runs(theirs[0], ours)]
        if (group := next((each for each in runs if next(_ways(*each), None)), None)) is None:
            return []
        groups.append(group)
        ours, theirs = (
            [leaf for leaf in side if leaf not in taken] for side, taken in zip((ours, theirs), group, strict=True)
        )
    return [] if ours or theirs else groups


def _runs(whole: Node, others: Sequence[Node]) -> Iterator[list[Node]]:
    """For each shape, as many of its first weights as would make up the whole."""
    for shape, size in {leaf.shape: leaf.size for leaf in others}.items():
        if 0 < size <= whole.size:
            yield [leaf for leaf in others if leaf.shape == shape][: whole.size // size]


def _ways(ours: Sequence[Node], theirs: Sequence[Node]) -> Iterator[list[Link]]:
    """The several weights are slices of the one, in their order, with their axes in any order."""
    (whole,), parts = sorted((ours, theirs), key=len)
    wanted = [length for length in parts[0].shape if length != 1]
    stacked = Elements.whole(whole).arranged(lambda positions: positions.squeeze())
    stacked = stacked if len(parts) > 1 else stacked.arranged(lambda positions: positions[None])
    for order in itertools.permutations(range(len(stacked.shape))):
        if [stacked.shape[axis] for axis in order] == [len(parts), *wanted]:
            turned, links = stacked.arranged(lambda positions, order=order: positions.permute(order)), []  # type: ignore[misc]
            for number, part in enumerate(parts):
                pair = (
                    turned.arranged(lambda positions, number=number: positions[number]),  # type: ignore[misc]
                    Elements.whole(part).arranged(lambda positions: positions.squeeze()),
                )
                links.append(Link(*(pair if whole.side == "port" else pair[::-1]), is_given=True))
            yield links
