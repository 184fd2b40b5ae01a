"""Running the real port, and adding up each layer's currents and spikes as the steps go by."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from portproof.observe import slots
from portproof.observe.record.program import Batch, Program
from portproof.spiking.folding import NeuronLayer
from portproof.spiking.neurons import Fire, intercepting, spikes_in

# Given a site and a step, the current that its neurons get in place of the network's; flat, over one step's elements.
Drive = Callable[[NeuronLayer, int], torch.Tensor]


@dataclass
class Firing:
    """One site's totals so far, flat over its elements. Currents are times the site's gain."""

    current: torch.Tensor
    output: torch.Tensor
    spikes: torch.Tensor  # how many each element fired, of either sign
    peak: torch.Tensor  # the highest that `current` has been
    steps: int = 0
    largest: float = 0.0  # of one spike
    inhibits: bool = False  # some spike was negative
    earlier: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # after T/4 and T/2 steps


@dataclass(frozen=True)
class Firings:
    """One run of the real port."""

    layers: dict[NeuronLayer, Firing]
    outputs: dict[str, torch.Tensor]


@dataclass(frozen=True)
class Stepper:
    program: Program
    batch: Batch
    sites: Sequence[NeuronLayer]
    steps: int
    unit: float  # what one step weighs in the totals
    warmed: bool = False  # start as a second sample does, after a forward and a reset
    seed: int = 0  # of a random encoder

    def run(self, drive: Drive | None = None, remembering: bool = False) -> Firings:
        """With `remembering`, each neuron starts a step as it ended the last, whatever was done to it between."""
        by_call = {(site.module, call): site for site in self.sites for call in site.calls}
        firings = {site: Firing(*torch.zeros(4, site.current.size, dtype=torch.float64)) for site in self.sites}
        ended: dict[str, slots.Snapshot] = {}

        def around(name: str, call: int, current: torch.Tensor, fire: Fire) -> Any:
            site = by_call.get((name, call))
            if site is None:
                return fire(current)
            neuron = self.program.model.get_submodule(name)
            if name in ended:
                slots.restore(slots.changed(ended[name], slots.snapshot(neuron)), ended[name])
            current = current.clone(memory_format=torch.contiguous_format)
            for offset, elements in enumerate(self._by_step(site, current) if drive else ()):
                assert drive is not None
                elements.copy_(drive(site, firings[site].steps + offset).reshape(elements.shape) / site.gain)
            result = fire(current.clone())
            if remembering:
                ended[name] = slots.snapshot(neuron)
            for given, fired in zip(self._by_step(site, current), self._by_step(site, spikes_in(result)), strict=True):
                self._count(firings[site], given.flatten().cpu() * site.gain, fired.flatten().cpu())
            return result

        with self.program.untouched(), torch.no_grad():
            if self.warmed:
                self.program.forward(self._fresh_batch())
                self.program.reset()
            torch.manual_seed(self.seed)
            with intercepting(self.program.model, {site.module for site in self.sites}, around):
                outputs = self.program.forward(self._fresh_batch())
            return Firings(firings, {path: output.detach().cpu().clone() for path, output in outputs.items()})

    def _fresh_batch(self) -> Mapping[str, torch.Tensor]:
        return {name: value.clone() for name, value in self.batch.items()}

    def _by_step(self, site: NeuronLayer, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return [tensor] if site.stride is None else tensor.reshape(-1, self.steps, site.stride).unbind(1)

    def _count(self, firing: Firing, current: torch.Tensor, spikes: torch.Tensor) -> None:
        firing.current += current.double() * self.unit
        firing.peak.clamp_(min=firing.current)
        firing.output += spikes.double() * self.unit
        firing.spikes += spikes != 0
        firing.steps += 1
        firing.largest = max(firing.largest, float(spikes.abs().max()))
        firing.inhibits |= bool((spikes < 0).any())
        if firing.steps in (self.steps // 4, self.steps // 2):
            firing.earlier[firing.steps] = firing.current.clone(), firing.output.clone()
