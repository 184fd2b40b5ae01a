"""One probe: weights, inputs and draws for the reference, and every value that it computes from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from portproof.frontends.probe_values import generator_for
from portproof.ir.node import Node
from portproof.ir.replay import Replay, compute
from portproof.mapping.matching import magnitude
from portproof.mapping.structure import Structure
from portproof.observe.record import draws

# The root mean square of each layer's result. Epsilons show when it is quiet, and clipping when it is loud.
NORMAL, QUIET, LOUD, WITNESS = 1.0, 0.01, 6.0, 0.45
_POWER_OF_LEVEL = {"scale": 1, "shift": 1, "mean": 1, "variance": 2}


@dataclass(frozen=True)
class Givens:
    """The reference's leaves."""

    weight: Callable[[str], torch.Tensor]
    inputs: Mapping[str, torch.Tensor]
    draws: Mapping[str, torch.Tensor]
    opaque: Mapping[str, torch.Tensor]
    seed: int
    held: frozenset[str] = frozenset()  # weights that stay as built, because the port has them as constants

    def jittered(self, reference: Structure) -> Givens:
        """With learnt weights that keep their signs and rough sizes, and none of which is zero or one."""

        def weight(name: str) -> torch.Tensor:
            value = self.weight(name).float()
            if not reference.weights[name].trainable:
                return value
            noise = torch.rand(value.shape, generator=generator_for(name, self.seed + 1))
            return value.where(value != 0, 0.05) * (0.75 + noise / 2)

        return replace(self, weight=weight)


class Probe:
    def __init__(self, reference: Structure, givens: Givens, level: float | None = None) -> None:
        """With a `level`, the weights are rescaled in one pass so that signals neither die nor blow up."""
        self.givens = givens
        self.level = level
        self._reference = reference
        self._weights: dict[str, torch.Tensor] = {}
        self._factors: dict[str, float] = {}
        self._replay = Replay(self.leaf)
        self._calibrated = level is None

    def weight(self, name: str) -> torch.Tensor:
        self._calibrate()
        if name not in self._weights:
            value, factor = self.givens.weight(name).float(), self._factors.get(name, 1.0)
            self._weights[name] = value if factor == 1 else value * factor
        return self._weights[name]

    def leaf(self, node: Node) -> torch.Tensor | None:
        if node.kind == "weight":
            return self.weight(node.name)
        if node.kind == "input":
            return self.givens.inputs[node.name]
        if node.kind == "opaque":
            return self.givens.opaque.get(node.name)
        if node.kind == "draw":
            given = self.givens.draws.get(node.name)
            return own_draw(node, self.givens.seed) if given is None else given.reshape(node.shape)
        return None

    def value(self, node: Node) -> torch.Tensor:
        self._calibrate()
        return self._replay.value(node)

    def release(self) -> None:
        self._weights.clear()
        self._replay.values.clear()

    def first_nan(self) -> Node | None:
        """Where the NaN comes from, if one reaches an output."""

        def has_nan(node: Node) -> bool:
            return node.is_float and bool(self.value(node).isnan().any())

        graph = self._reference.graph
        return next(filter(has_nan, graph.live)) if any(map(has_nan, graph.outputs.values())) else None

    def _calibrate(self) -> None:
        if self._calibrated or self.level is None:
            return
        self._calibrated = True
        for unit in self._reference.units:
            for leaf, role in [*unit.leaves.items(), *((elements.leaf, "shift") for elements in unit.bias)]:
                if self._is_free(leaf):
                    self._factors[leaf.name] = self.level ** _POWER_OF_LEVEL.get(role, 0)
        for unit in self._reference.units:
            kernels = [elements.leaf for elements in unit.kernel]
            is_new = all(leaf.name not in self._weights and leaf.name not in self._factors for leaf in kernels)
            if len(kernels) == 1 and not unit.leaves and self._is_free(kernels[0]) and is_new:
                self._rescale(unit.site, kernels[0], self.level)

    def _is_free(self, leaf: Node) -> bool:
        return leaf.kind == "weight" and leaf.name in self._reference.weights and leaf.name not in self.givens.held

    def _rescale(self, site: Node, kernel: Node, level: float) -> None:
        static = self._reference.graph.static
        trial = Replay(self.leaf)
        result = compute(site, lambda item: (trial if item in static else self._replay).value(item), torch.float32)
        size = magnitude(result) / math.sqrt(max(result.numel(), 1))
        if 0 < size < math.inf and not 0.6 < level / size < 1.5 and kernel not in self._replay.values:
            self._factors[kernel.name] = level / size
            del self._weights[kernel.name]
            result = result * (level / size)
        if all(node.kind in ("move", "weight", "constant") for node in trial.values):
            self._replay.values[site] = result  # the result is linear in the kernel, so it need not be made again


def own_draw(node: Node, seed: int) -> torch.Tensor:
    if node.value is not None:
        return node.value  # type: ignore[no-any-return]
    values = draws.sample(node.op, node.shape, generator_for(f"{node.side} {node.name}", seed))
    if node.op == "uniform" and node.size > 1:
        # However few the elements (one a sample, in drop path), one is dropped and one is kept.
        values.view(-1)[:2] = torch.tensor([1e-4, 1 - 1e-4])
    return values
