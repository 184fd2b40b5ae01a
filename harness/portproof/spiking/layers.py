"""Each layer of neurons beside the reference's activation that it stands for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from portproof.checks.passes import AlignedPass
from portproof.ir.node import Node
from portproof.ir.replay import Replay
from portproof.mapping import spread
from portproof.mapping.elements import Elements
from portproof.mapping.layout import Layout
from portproof.mapping.mapping import Link
from portproof.mapping.matching import relative_error
from portproof.observe.record.program import Program
from portproof.report.finding import LayerRow, Spikes
from portproof.spiking.activations import RateActivation, Weights
from portproof.spiking.firing import Firing
from portproof.spiking.folding import Folded, NeuronLayer
from portproof.spiking.passes import Simplified
from portproof.spiking.response import SpikeTarget


@dataclass(frozen=True)
class Pair:
    site: NeuronLayer
    activation: RateActivation
    name: str  # the activation's
    layout: Layout
    scale: float  # the port's values over the reference's, where thresholds are applied outside the neurons

    def to_port(self, value: torch.Tensor) -> torch.Tensor:
        return self.layout.apply(value, (-1,)).double() * self.scale

    def to_reference(self, elements: torch.Tensor) -> torch.Tensor:
        return self.layout.inverse.apply(elements / self.scale, self.activation.source.shape).float()

    def target(self, weights: Weights) -> SpikeTarget:
        top = float(self.activation.top(weights).max()) * self.scale
        return SpikeTarget(
            lambda elements: self.to_port(self.activation(self.to_reference(elements), weights)),
            top,
            self.activation.is_quantised,
        )


def pair_sites(aligned: AlignedPass, folded: Folded, ours: Simplified, theirs: Simplified) -> list[Pair]:
    """By the cut point at a site's spikes, or at the first multiple of them that has one."""
    alignment = aligned.alignment
    # Where no value is negative, a ReLU's result is also its input, and may have been matched with either.
    by_result = {theirs.aligned[end]: each for each in theirs.activations for end in (each.source, each.result)}
    pairs = []
    for site in folded.sites:
        node, scale = ours.aligned[site.spikes], 1.0
        while node not in alignment.cuts and (reader := _scaling_reader(aligned, node)):
            node = reader
        cut = alignment.cuts.get(node) or alignment.cuts.get(ours.aligned[site.current])
        if cut is not None and cut.reference in by_result:
            if node is not ours.aligned[site.spikes] and node in alignment.cuts:
                spikes, scaled = (
                    aligned.sweep.value(each).double().norm() for each in (ours.aligned[site.spikes], node)
                )
                scale = float(spikes / scaled)
            result = theirs.aligned[by_result[cut.reference].result]
            name = result.origin.layer or alignment.reference.node_name(result)
            pairs.append(Pair(site, by_result[cut.reference], name, cut.layout, scale))
    return pairs


def _scaling_reader(aligned: AlignedPass, node: Node) -> Node | None:
    graph = aligned.alignment.port.graph
    for reader in graph.consumers[node]:
        others = [item for item in reader.inputs if item is not node]
        if reader.op in ("mul", "div", "reshape") and all(item in graph.static and item.size == 1 for item in others):
            return reader
    return None


def threshold_link(pair: Pair, port: Program) -> Link | None:
    """The neuron's one weight for the activation's one, if they are of a size."""
    weights = [w for name, w in port.weights.items() if name.startswith(pair.site.module + ".")]
    weights = [weight for weight in weights if weight.trainable] or weights
    if len(weights) != 1 or len(pair.activation.thresholds) != 1:
        return None
    ours, theirs = (
        Node("port", "weight", "weight", weights[0].shape, name=weights[0].name),
        pair.activation.thresholds[0],
    )
    if ours.size != theirs.size:
        return None
    return Link(Elements.whole(ours).arranged(torch.flatten), Elements.whole(theirs).arranged(torch.flatten))


def reference_run(pairs: list[Pair], firings: Mapping[NeuronLayer, Firing], weights: Weights, leaf: Replay) -> Replay:
    """The reference from its inputs. Where a value lies on a threshold, it takes the level that the port took."""
    by_result = {pair.activation.result: pair for pair in pairs if pair.activation.is_quantised}

    def settled(node: Node, value: torch.Tensor) -> torch.Tensor:
        if node not in by_result:
            return value
        pair = by_result[node]
        current = pair.to_port(replay.value(pair.activation.source))
        return pair.to_reference(pair.target(weights).nearest(current, firings[pair.site].output))

    replay = Replay(lambda node: leaf.value(node) if node.is_leaf else None, after=settled)
    return replay


def _wanted(pair: Pair | None, firing: Firing, reference: Replay) -> torch.Tensor:
    """Neurons with no counterpart are to pass on the values that reach them."""
    return firing.current.relu() if pair is None else pair.to_port(reference.value(pair.activation.result))


def distances(pair: Pair | None, firing: Firing, reference: Replay) -> Iterator[tuple[int, float]]:
    """The mean absolute difference from the reference's activation, after T/4, T/2 and T steps."""
    wanted, scale = _wanted(pair, firing, reference), pair.scale if pair else 1
    for steps, (current, output) in firing.earlier.items():
        share = float(current.norm() / firing.current.norm()) if current.any() and firing.current.any() else 1.0
        yield steps, float((output / share - wanted).abs().mean()) / scale
    yield firing.steps, float((firing.output - wanted).abs().mean()) / scale


def row(
    site: NeuronLayer, pair: Pair | None, firing: Firing, reference: Replay, is_flawed: bool, pictures: bool
) -> LayerRow:
    wanted = _wanted(pair, firing, reference)
    spikes = Spikes(
        l1=float((firing.output - wanted).abs().mean()) / (pair.scale if pair else 1),
        count=int(firing.spikes.sum()),
        rate=float(firing.spikes.mean()) / firing.steps,
        silent=float((firing.spikes == 0).double().mean()),
        saturated=float((firing.spikes == firing.steps).double().mean()),
    )
    accumulated = relative_error(firing.output, wanted)
    return LayerRow(
        kind="spiking neurons",
        reference=pair.name if pair else None,
        port=site.module,
        status="differs" if is_flawed else "agrees" if pair else "unchecked",
        reference_shape=pair.activation.result.shape if pair else None,
        port_shape=site.spikes.shape,
        accumulated=accumulated if math.isfinite(accumulated) else None,
        histograms=spread.histograms(firing.output, wanted) if pictures else None,
        spikes=spikes,
    )
