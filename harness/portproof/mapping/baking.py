"""For a port that is only for inference: weights into which a norm is folded, or a kernel's preparation is baked.

Each side's layer is measured, not read: its kernel as the product gets it, and a scale and a shift for each channel.
The port's own weights are then solved for, so that it measures the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from portproof.ir.node import Node, ancestry
from portproof.ir.replay import Replay
from portproof.mapping.elements import Elements, behind_views
from portproof.mapping.linking import Way
from portproof.mapping.mapping import Link, WeightMapping, Weights, computed_links
from portproof.mapping.structure import Structure
from portproof.mapping.units import Role, Unit, as_kernel

Values = dict[str, torch.Tensor]


@dataclass(frozen=True)
class FoldableLayer:
    """A linear unit, a fixed scale and shift for each channel, or the one followed by the other."""

    units: tuple[Unit, ...]

    @staticmethod
    def starting_with(side: Structure, unit: Unit) -> FoldableLayer | None:
        if unit.kind != "linear":
            return FoldableLayer((unit,)) if _is_fixed(unit) else None
        if (
            len(unit.kernel) > 1
            or len(unit.pieces) > 1
            or any(elements.leaf.kind != "weight" for elements in unit.kernel)
        ):
            return None
        after = side.downstream[unit]
        follows = len(after) == 1 and after[0].operand and behind_views(after[0].operand) is behind_views(unit.end)
        fits = follows and _is_fixed(after[0]) and after[0].weights[0].size == unit.kernel[0].shape[0]
        return FoldableLayer((unit, after[0]) if fits else (unit,))

    @property
    def kernel(self) -> Elements | None:
        return next(iter(self.units[0].kernel), None)

    @property
    def form(self) -> object:
        """Two layers of one form have the same weights, and are mapped weight by weight."""
        first = self.units[0]
        if self.kernel is None:
            return len(first.weights)
        steps = [node.op for node in ancestry([first.uses[0].node])[0] if node.kind != "move" and not node.is_leaf]
        return len(self.units), len(first.leaves), bool(steps)

    @functools.cached_property
    def roles(self) -> dict[Node, Role]:
        """Of all its weights but the kernel."""
        biases: dict[Node, Role] = {elements.leaf: "shift" for elements in self.units[0].bias}
        return biases | {leaf: role for unit in self.units for leaf, role in unit.leaves.items()}

    def neutral(self) -> Values:
        return {leaf.name: torch.full(leaf.shape, float(role not in _SHIFTS)) for leaf, role in self.roles.items()}

    def derived_kernel(self, weights: Weights) -> torch.Tensor:
        unit = self.units[0]
        return as_kernel(_value(unit.uses[0].node, weights, {}), unit.site, unit.uses[0].node)

    def response(self, weights: Weights, level: float) -> torch.Tensor:
        """For each channel, the result if the product (or the input, where there is no kernel) is `level`."""
        return self._result(weights, level).flatten()[self._channels]

    def _result(self, weights: Weights, level: float) -> torch.Tensor:
        start = self.units[0].site if self.kernel else self.units[0].operand
        assert start is not None
        return _value(self.units[-1].end, weights, {start: torch.full(start.shape, level)})

    @functools.cached_property
    def _channels(self) -> torch.Tensor:
        """A position of each channel in the result, found by passing labels through one of the weights."""
        leaf = self.last("shift", "scale", "mean")
        if leaf is None:
            return torch.zeros(1, dtype=torch.long)
        given = (torch.zeros(leaf.size), torch.ones(leaf.size), torch.arange(float(leaf.size)))
        values = (self.neutral() | {leaf.name: each.reshape(leaf.shape)} for each in given)
        zero, one, labelled = (self._result(each.__getitem__, 1.0).flatten() for each in values)
        labels = ((labelled - zero) / (one - zero)).round().long().clamp(0, leaf.size - 1)
        return torch.zeros(leaf.size, dtype=torch.long).scatter_(0, labels, torch.arange(len(labels)))

    def last(self, *roles: Role) -> Node | None:
        return next((leaf for role in roles for leaf in reversed(self.roles) if self.roles[leaf] == role), None)


_SHIFTS: tuple[Role, ...] = ("shift", "mean")


def _is_fixed(unit: Unit) -> bool:
    """As a batch norm is in evaluation mode, and a layer norm is not."""
    roles, sizes = set(unit.leaves.values()), {leaf.size for leaf in unit.leaves}
    is_plain = unit.site.kind == "elementwise" and unit.operand is not None and unit.operand.size == unit.end.size
    return unit.kind == "affine" and "other" not in roles and len(sizes) == 1 and (is_plain or "variance" in roles)


def _value(node: Node, weights: Weights, given: dict[Node, torch.Tensor]) -> torch.Tensor:
    return Replay(lambda item: weights(item.name) if item.kind == "weight" else given.get(item)).value(node)


def baked(ours: FoldableLayer, theirs: FoldableLayer, by_shape: Way) -> list[Link]:
    """`by_shape` links the two kernels as they are, and so tells how one lies against the other."""
    layout = WeightMapping()
    for link in by_shape() if ours.kernel else ():
        layout.add(link)
    sources = [leaf for unit in theirs.units for leaf in unit.weights]

    def formula(name: str, reference: Weights) -> torch.Tensor:
        return dict(_solved(ours, theirs, layout, reference))[name]

    leaves = [leaf for unit in ours.units for leaf in unit.weights]
    return [link for leaf in leaves for link in computed_links(leaf, sources, functools.partial(formula, leaf.name))]


def _solved(
    ours: FoldableLayer, theirs: FoldableLayer, layout: WeightMapping, reference: Weights
) -> Iterator[tuple[str, torch.Tensor]]:
    def scale_of(layer: FoldableLayer, weights: Weights) -> torch.Tensor:
        return layer.response(weights, 1.0) - layer.response(weights, 0.0)

    # Without its shifts, so that a large one costs the scale no digits.
    unshifted = {leaf.name: torch.zeros(leaf.shape) for leaf, role in theirs.roles.items() if role in _SHIFTS}
    scale = scale_of(theirs, lambda name: unshifted[name] if name in unshifted else reference(name))
    values = ours.neutral()
    if ours.kernel and theirs.kernel:
        kernel, flat = theirs.derived_kernel(reference), torch.zeros(theirs.kernel.leaf.size)
        rows = scale / scale_of(ours, values.__getitem__)
        theirs.kernel.write(flat, kernel * rows.reshape(-1, *[1] * (kernel.dim() - 1)))
        leaf = ours.kernel.leaf
        values[leaf.name] = layout.value(leaf.name, lambda _: flat.reshape(theirs.kernel.leaf.shape))  # type: ignore[union-attr]
        _fit(values, ours.last("other") or leaf, ours.derived_kernel, ours.kernel.read(values[leaf.name]))
    elif gain := ours.last("scale"):
        _fit(values, gain, functools.partial(scale_of, ours), scale)
    if shift := ours.last(*_SHIFTS):
        _fit(values, shift, lambda weights: ours.response(weights, 0.0), theirs.response(reference, 0.0))
    yield from values.items()


def _fit(values: Values, leaf: Node, measure: Callable[[Weights], torch.Tensor], target: torch.Tensor) -> None:
    """Least squares for a weight in which the measure is linear, and each of whose elements has a part of its own."""
    with torch.enable_grad():
        ones = torch.ones(leaf.shape, requires_grad=True)
        at_zero, at_one = (
            measure((values | {leaf.name: each}).__getitem__) for each in (torch.zeros(leaf.shape), ones)
        )
        wanted, unit = (
            torch.autograd.grad(at_one, ones, (each - at_zero).detach(), retain_graph=True)[0]
            for each in (target, at_one)
        )
    values[leaf.name] = (wanted / unit).nan_to_num(0.0, 0.0, 0.0)
