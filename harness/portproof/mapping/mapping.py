"""The weight mapping: each of the port's weights as a gather from the reference's, plus any sum or fold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from portproof.ir.node import Node
from portproof.mapping.elements import Elements
from portproof_shared.lazy import Lazy

Weights = Callable[[str], torch.Tensor]  # one side's, by name


@dataclass(frozen=True, eq=False)
class Link:
    """port elements += factor * reference elements + offset. Both have one shape."""

    port: Elements
    reference: Elements
    factor: float = 1.0
    offset: float = 0.0
    # "second": a bias that the port has twice, and that starts at zero. "fold": a bias moved into a running mean.
    # "computed": the reference's weight only goes into the `formula` for the port's, and their elements are not paired.
    role: Literal["same", "second", "fold", "computed"] = "same"
    reordered: str = ""  # why the elements are in another order, if that is worth a note
    formula: Callable[[Weights], torch.Tensor] | None = None
    is_given: bool = False  # by the user, not found by dataflow

    @property
    def is_whole(self) -> bool:
        """Whether it takes every element of the reference's weight."""
        return self.reference.positions.numel() == self.reference.leaf.size

    def both(self, port: torch.Tensor, reference: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The linked elements of two tensors shaped as the two weights are, such as their gradients."""
        return self.port.read(port), self.reference.read(reference)


def links_between(port: Iterable[Elements], reference: Iterable[Elements], **fields: object) -> Iterator[Link]:
    """Links for two tensors of one shape, each of which may be pieced together from several weights."""
    reference = list(reference)
    for ours in port:
        for theirs in reference:
            if ours.is_view and theirs.is_view:
                yield Link(ours, theirs, **fields)  # type: ignore[arg-type]
                continue
            left, right = ours.listed(), theirs.listed()
            shared = (left >= 0) & (right >= 0)
            if bool(shared.all()):
                yield Link(ours, theirs, **fields)  # type: ignore[arg-type]
            elif bool(shared.any()):
                yield Link(Elements(ours.leaf, left[shared]), Elements(theirs.leaf, right[shared]), **fields)  # type: ignore[arg-type]


def computed_links(leaf: Node, sources: Iterable[Node], formula: Callable[[Weights], torch.Tensor]) -> list[Link]:
    return [Link(Elements.whole(leaf), Elements.whole(source), role="computed", formula=formula) for source in sources]


class WeightMapping:
    def __init__(self) -> None:
        self.links: list[Link] = []
        self._by_port: dict[str, list[Link]] = {}
        self._by_reference: dict[str, list[Link]] = {}

    def add(self, link: Link) -> None:
        self.links.append(link)
        self._by_port.setdefault(link.port.leaf.name, []).append(link)
        self._by_reference.setdefault(link.reference.leaf.name, []).append(link)

    def truncate(self, count: int) -> list[Link]:
        """Forget the links after the first `count`, and return them."""
        dropped, self.links[count:] = self.links[count:], []
        for link in dropped:
            self._by_port[link.port.leaf.name].remove(link)
            self._by_reference[link.reference.leaf.name].remove(link)
        return dropped

    def restart(self, links: Iterable[Link]) -> None:
        self.truncate(0)
        for link in links:
            self.add(link)

    def of_port(self, name: str) -> list[Link]:
        return self._by_port.get(name, [])

    def of_reference(self, name: str) -> list[Link]:
        return self._by_reference.get(name, [])

    def of(self, leaf: Node) -> list[Link]:
        return self.of_port(leaf.name) if leaf.side == "port" else self.of_reference(leaf.name)

    def linked(self, leaf: Node) -> torch.Tensor:
        """Which elements of a weight have a partner."""
        parts = [link.port if leaf.side == "port" else link.reference for link in self.of(leaf)]
        is_whole = any(elements.positions.numel() == leaf.size for elements in parts)
        if is_whole or not parts:
            return torch.tensor(is_whole).expand(leaf.shape)
        mask = torch.zeros(leaf.size, dtype=torch.bool)
        for elements in parts:
            elements.write(mask, torch.tensor(True))
        return mask.reshape(leaf.shape)

    def lacks(self, elements: Elements) -> bool:
        """Whether any of these elements has no partner."""
        if not (links := self.of(elements.leaf)):
            return True
        parts = [link.port if elements.leaf.side == "port" else link.reference for link in links]
        if sum(part.positions.numel() for part in parts) >= elements.leaf.size:
            return False
        read = elements.without_broadcast().listed()
        return not bool(self.linked(elements.leaf).flatten()[read[read >= 0]].all())

    @property
    def pairs(self) -> dict[str, tuple[str, ...]]:
        """For each paired weight of the port, the reference's weights that it stands for."""
        return {
            name: tuple(dict.fromkeys(link.reference.leaf.name for link in links if link.role != "fold"))
            for name, links in self._by_port.items()
            if links
        }

    def convert(self, reference: Weights) -> Mapping[str, torch.Tensor]:
        """Every paired weight of the port. A result may be a view of the reference's tensor."""
        return Lazy(self.pairs, lambda name: self.value(name, reference))

    def value(self, name: str, reference: Weights) -> torch.Tensor:
        links = self._by_port[name]
        first, leaf = links[0], links[0].port.leaf
        if first.formula is not None:
            return first.formula(reference)
        source = first.reference.read(reference(first.reference.leaf.name))
        is_plain = len(links) == 1 and (first.factor, first.offset) == (1, 0)
        if is_plain and first.port.is_view and source.numel() == leaf.size:
            strides = first.port.positions.stride()
            return _reshaped(source.permute(sorted(range(source.dim()), key=lambda axis: -strides[axis])), leaf.shape)
        flat = torch.zeros(leaf.size, dtype=source.dtype)
        for link in links:
            part = link.reference.read(reference(link.reference.leaf.name)) * link.factor + link.offset
            link.port.write(flat, part)
        return flat.reshape(leaf.shape)


def _reshaped(elements: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A dense kernel whose columns are reordered is copied in the order in which it lies, which is faster."""
    if len(shape) == 2 and elements.dim() > 2 and elements.shape[0] == shape[0] and elements.stride(0) == 1:
        return elements.movedim(0, -1).reshape(shape[::-1]).t()
    return elements.reshape(shape)
