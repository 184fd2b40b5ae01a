"""The reference's graphs and leaves, each read once."""

from __future__ import annotations

import torch

from portproof.frontends.reference import Reference, tensors
from portproof.ir.node import Graph
from portproof.ir.reference import Observation, PassName, WeightSet
from portproof.mapping.probe import Givens


class Recordings:
    def __init__(self, reference: Reference, seed: int) -> None:
        self._reference = reference
        self._seed = seed
        self._probe: dict[str, torch.Tensor] = {}

    def weight(self, name: str, which: WeightSet = "probe") -> torch.Tensor:
        if which != "probe":
            return torch.from_numpy(self._reference.value(name, which))
        if name not in self._probe:
            self._probe[name] = torch.from_numpy(self._reference.value(name, which)).float()
        return self._probe[name]

    def inputs(self, name: PassName) -> dict[str, torch.Tensor]:
        return self._reference.inputs(name)

    def graph(self, name: PassName) -> Graph:
        return self._reference.graph(name, self.weight)

    def givens(self, name: PassName, observed: Observation | None = None, which: WeightSet = "probe") -> Givens:
        """With an observation, the leaves with which the real framework made it."""
        drawn, opaque = (tensors(observed.draws), tensors(observed.opaque)) if observed else ({}, {})
        return Givens(lambda key: self.weight(key, which), self.inputs(name), drawn, opaque, self._seed)
