"""Mappings that come from the user: their map_weights(), and one checkpoint that both sides have loaded.

Either is only a proposal. It is kept if the port agrees better under it than under the mapping found by dataflow.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from portproof.ir.node import Node, Side
from portproof.ir.reference import Weight
from portproof.mapping.elements import Elements
from portproof.mapping.index_maps import equal_rows, strided_views
from portproof.mapping.mapping import Link, WeightMapping, Weights, computed_links

Converter = Callable[[Weights], Mapping[str, torch.Tensor]]  # from the reference's weights to some of the port's
_MOST_PAIRS = 400  # of weights that are searched for parts of each other


def leaves_for(side: Side, weights: Mapping[str, Weight]) -> dict[str, Node]:
    return {name: Node(side, "weight", "weight", weight.shape, name=name) for name, weight in weights.items()}


class FromFunction:
    """The links that a function amounts to, found by passing labels through it."""

    def __init__(self, convert: Converter, port: Mapping[str, Weight], reference: Mapping[str, Weight]) -> None:
        self._convert, self._port = convert, port
        self._ours, self._theirs = leaves_for("port", port), leaves_for("reference", reference)
        self._last: tuple[dict[str, torch.Tensor], Mapping[str, torch.Tensor]] | None = None

    def links(self, samples: list[Weights]) -> list[Link]:
        """An index map has to give what the function gives on every sample. Other weights are left to it."""
        numbers = {name: float(number) for number, name in enumerate(self._theirs)}
        fills = (lambda leaf: 0.0, lambda leaf: 1.0, lambda leaf: numbers[leaf.name])
        zero, one, source = (self._on(lambda leaf, fill=fill: torch.full(leaf.shape, fill(leaf))) for fill in fills)  # type: ignore[misc]
        position = self._on(lambda leaf: torch.arange(leaf.size, dtype=torch.float64).reshape(leaf.shape))
        results, mapping, rest = [self._convert(sample) for sample in samples], WeightMapping(), []
        for name in results[0]:
            count = len(mapping.links)
            if all(name in each for each in (zero, one, source, position)):
                for link in self._index_map(name, *(each[name].flatten() for each in (zero, one, source, position))):
                    mapping.add(link)
            if not mapping.of_port(name) or not all(
                torch.allclose(mapping.value(name, sample).float(), result[name].float(), 1e-5, 1e-7, equal_nan=True)
                for sample, result in zip(samples, results, strict=True)
            ):
                mapping.truncate(count)
                rest.append(name)
        others = [*self._computed(rest, samples[0], results[0], mapping)] if rest else []
        return [replace(link, is_given=True) for link in (*mapping.links, *others)]

    def _on(self, make: Callable[[Node], torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return self._convert(lambda name: make(self._theirs[name]).double())

    def _index_map(self, name: str, zero: torch.Tensor, one: torch.Tensor, *labels: torch.Tensor) -> Iterator[Link]:
        leaf, factor, theirs = self._ours[name], one - zero, list(self._theirs.values())
        source, position = (((each - zero) / factor).nan_to_num(-1, -1, -1).round().long() for each in labels)
        for number in source.unique().tolist():
            if not 0 <= number < len(theirs):
                continue
            here = (source == number).nonzero()[:, 0]
            there = position[here].clamp(0, theirs[number].size - 1)
            yield Link(*_as_views(leaf, here, theirs[number], there), float(factor[here[0]]), float(zero[here[0]]))

    def _computed(
        self, names: list[str], sample: Weights, result: Mapping[str, torch.Tensor], plain: WeightMapping
    ) -> Iterator[Link]:
        sources: dict[str, list[Node]] = {name: [] for name in names}
        for other, leaf in self._theirs.items():
            moved = self._convert(lambda key, other=other: sample(key) * 1.5 + 0.25 if key == other else sample(key))  # type: ignore[misc]
            for name in (name for name in names if name in moved and not torch.equal(moved[name], result[name])):
                sources[name].append(leaf)
        for name, found in sources.items():
            leaf, layer = self._ours[name], self._port[name].layer
            beside = [link for link in plain.links if self._port[link.port.leaf.name].layer == layer]
            first = [link for link in beside if link.port.leaf.shape == leaf.shape and "bias" in link.port.leaf.name]
            if not found and first and "bias" in name and not result[name].any():  # a recurrent layer's second bias
                for link in plain.of_port(first[-1].port.leaf.name):
                    yield Link(Elements(leaf, link.port.positions), link.reference, 0.0, role="second")
            else:  # a constant is counted with its layer
                found = found or [link.reference.leaf for link in beside[:1]] or [*self._theirs.values()][:1]
                yield from computed_links(leaf, found, functools.partial(self._value, name, found, sample))

    def _value(self, name: str, sources: list[Node], rest: Weights, reference: Weights) -> torch.Tensor:
        """The function converts every weight at once, so its last result serves for as long as it is right."""
        wanted = {leaf.name: reference(leaf.name) for leaf in sources}
        if self._last is None or not all(torch.equal(self._last[0][key], value) for key, value in wanted.items()):

            def given(key: str) -> torch.Tensor:
                try:
                    return reference(key)
                except KeyError:  # as for a gradient, which a stored statistic does not have
                    return rest(key)

            weights = {key: given(key) for key in self._theirs}
            self._last = weights, self._convert(weights.__getitem__)
        return self._last[1][name].float()


def _as_views(ours: Node, here: torch.Tensor, theirs: Node, there: torch.Tensor) -> tuple[Elements, Elements]:
    """Strides take no memory, and can be told in words; other maps are kept as lists."""
    views = strided_views([Elements.whole(ours)], here, [Elements.whole(theirs)], there)
    exact = (pair for pair in views if pair[0].positions.numel() == len(here))
    return next(exact, (Elements(ours, here), Elements(theirs, there)))


def from_equal_values(
    port: Mapping[str, Weight], ours: Weights, reference: Mapping[str, Weight], theirs: Weights
) -> list[Link]:
    """Links between the weights that hold the same numbers as built, in any order, or as parts of one another."""
    sides = [_telling(leaves_for("port", port), ours), _telling(leaves_for("reference", reference), theirs)]
    by_print: dict[object, list[Node]] = {}
    for leaf, value in sides[1].items():
        by_print.setdefault(_fingerprint(value), []).append(leaf)
    mapping = WeightMapping()
    for leaf, value in sides[0].items():
        if len(equal := by_print.get(_fingerprint(value), [])) == 1:
            other = sides[1][equal[0]]
            listed = Elements(leaf, value.flatten().argsort()), Elements(equal[0], other.flatten().argsort())
            mapping.add(next(_equal_parts(leaf, value, equal[0], other), None) or Link(*listed))
    rest = [[leaf for leaf in side if not mapping.of(leaf)] for side in sides]
    for leaf, part in itertools.islice(itertools.product(*rest), _MOST_PAIRS if mapping.links else 0):
        for link in itertools.islice(_equal_parts(leaf, sides[0][leaf], part, sides[1][part]), 1):
            mapping.add(link)
    return [replace(link, is_given=True) for link in mapping.links if not mapping.lacks(Elements.whole(link.port.leaf))]


def _telling(leaves: Mapping[str, Node], weights: Weights) -> dict[Node, torch.Tensor]:
    """A weight that is full of one number equals too many others."""
    values = {leaf: weights(name).float() for name, leaf in leaves.items() if leaf.size > 1}
    return {leaf: value for leaf, value in values.items() if bool(value.min() < value.max())}


def _fingerprint(value: torch.Tensor) -> object:
    return value.numel(), float(value.min()), float(value.max())


def _equal_parts(ours: Node, left: torch.Tensor, theirs: Node, right: torch.Tensor) -> Iterator[Link]:
    for here, there in itertools.islice(equal_rows(left.reshape(-1, 1), right.reshape(-1, 1), 0.0), 1):
        views = strided_views([Elements.whole(ours)], here, [Elements.whole(theirs)], there)
        yield from (Link(own, other) for own, other in views if torch.equal(own.read(left), other.read(right)))
