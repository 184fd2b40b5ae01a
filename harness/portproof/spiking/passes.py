"""Aligning the folded port with the reference, each with plain ReLUs where it has neurons or quantisers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from portproof.checks.passes import Passes
from portproof.checks.recordings import Recordings
from portproof.frontends.reference import Reference
from portproof.ir.node import Graph, Node
from portproof.ir.reference import PassName
from portproof.mapping.sweep import Explainer
from portproof.observe.record.program import Program
from portproof.project.settings import Settings
from portproof.spiking.activations import RateActivation, find_activations, with_relus
from portproof.spiking.folding import Folded, fold
from portproof.spiking.neurons import NoNeurons, find_neurons, gain_of
from portproof.spiking.recording import record_steps
from portproof.spiking.terms import Clock


@dataclass(frozen=True)
class Simplified:
    """A graph as it is, and what each of its nodes is in the graph that was aligned."""

    graph: Graph
    activations: list[RateActivation]
    aligned: Mapping[Node, Node]


class _ReluRecordings(Recordings):
    simplified: Simplified

    def graph(self, name: PassName) -> Graph:
        exact = super().graph(name)
        activations = find_activations(exact, functools.cache(lambda key: self.weight(key, "built").float()))
        plain, made = with_relus(exact, activations)
        self.simplified = Simplified(exact, activations, made)
        self.has_scalars = any(leaf.size == 1 for leaf in plain.leaves("weight"))
        return plain


class FoldedPasses(Passes):
    recordings: _ReluRecordings

    def __init__(
        self, reference: Reference, port: Program, settings: Settings, seed: int, explainer: Explainer
    ) -> None:
        # The tolerance is for the neurons. What lies between them is linear, and must agree to rounding.
        super().__init__(reference, port, settings.model_copy(update={"tolerance": {}}), seed, explainer)
        time = settings.time
        assert time is not None
        self.clock = Clock(time.steps, 1.0 if time.reduce == "sum" else 1 / time.steps, time.axis or 0)
        self.recordings = _ReluRecordings(reference, seed)
        self.folds: dict[Graph, tuple[Folded, Simplified]] = {}  # by the graph that was aligned

    def port_graph(self, name: PassName, batch: Mapping[str, torch.Tensor]) -> Graph:
        port = self.port
        neurons = find_neurons(port, batch, self.clock.steps, self.clock.axis)
        if not neurons:
            raise NoNeurons
        graph, largest_spikes = record_steps(port, batch, neurons)
        gains = {each: gain_of(port.model.get_submodule(each), largest_spikes[each]) for each in neurons}
        folded = fold(graph, self.clock, gains)

        def threshold(leaf: Node) -> torch.Tensor | None:
            """A single number that scales currents or spikes has no partner among the reference's layers."""
            return port.built[leaf.name].detach() if leaf.size == 1 and not self.recordings.has_scalars else None

        # The port may also quantise as the reference does, outside its neurons.
        quantisers = [each for each in find_activations(folded.graph, port.built.__getitem__) if each.is_quantised]
        plain, made = with_relus(folded.graph, quantisers, threshold)
        self.folds[plain] = folded, Simplified(folded.graph, quantisers, made)
        return plain
