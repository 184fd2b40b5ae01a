"""Holding the folded graph, fed with the real spikes, to the real currents and outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from portproof.ir.node import Node, ancestry
from portproof.ir.replay import Replay, ReplayError
from portproof.ledger.ledger import Obligation
from portproof.mapping.matching import relative_error
from portproof.report.finding import Finding
from portproof.spiking import findings
from portproof.spiking.firing import Firings, Stepper
from portproof.spiking.folding import Folded, is_linear

FOLD_LIMIT = 1e-4
BIASED = 0.03  # an encoder's gain is itself known only to 0.02
_SEEDS = 16  # noise points one way in all of them once in 2**15 at worst


@dataclass(frozen=True)
class Totals:
    folded: Folded
    stepper: Stepper
    owed: Obligation

    def measure(self, run: Firings, earlier: list[Finding], is_sound: bool) -> list[Finding]:
        """`is_sound` says that the folded graph has no fault of its own; `earlier` are the findings so far."""
        replay, spikes = self._replay(run), {site.spikes for site in self.folded.sites}
        blamed = {place for finding in earlier for place in finding.where}
        nonlinear: dict[Node, float] = {}
        found: list[Finding] = []
        for node, value in self._real(run).items():
            way = ancestry([node], spikes.__contains__)[0]
            try:
                if set(way).isdisjoint(self.folded.encoded):
                    error = relative_error(value, replay.value(node).double().flatten())
                else:
                    found += filter(None, [self._of_random_spikes(node, way, run)] if is_sound and not found else [])
                    self.owed.hold(max((each.error or math.inf for each in found), default=0.0), BIASED)
                    continue
            except ReplayError:
                error = math.inf
            suspects = [each for each in self.folded.nonlinear if each in way]
            if error <= FOLD_LIMIT or suspects or not is_sound:
                self.owed.hold(error, FOLD_LIMIT)
            else:
                place = node.origin.layer or "the output"
                self.owed.leave(f"The steps before {place} could not be folded into one sum over time.")
            if error > FOLD_LIMIT:
                nonlinear |= {each: error for each in suspects if blamed.isdisjoint(each.origin.places[:1])}
        if nonlinear:
            found.append(findings.nonlinear_on_spikes(list(nonlinear), min(max(nonlinear.values()), 1e9)))
        self.owed.follows |= {key for each in earlier if not is_sound for key in each.explains}
        return [each.explaining(self.owed) for each in found]

    def _of_random_spikes(self, node: Node, way: list[Node], run: Firings) -> Finding | None:
        """They equal their rate only on average, so what counts is an error that neither steps nor seeds remove."""
        replay, port = self._replay(run), self.stepper.program
        expected = replay.value(node).double().flatten()
        noise = relative_error(self._real(run)[node], expected)
        if noise > BIASED and self._is_steady(node, run):
            return findings.sampled_once(noise, port)
        misses = [self._real(run)[node] - expected]
        for seed in range(1, _SEEDS):
            other = replace(self.stepper, seed=seed).run()
            miss = self._real(other)[node] - self._replay(other).value(node).double().flatten()
            if any(float(miss @ earlier) <= 0 for earlier in misses):
                return None
            misses.append(miss)
        bias = min(relative_error(expected + torch.stack(misses).mean(0), expected), 1e9)
        if bias <= BIASED:
            return None
        sources = [each for each in self.folded.encoded if each in way]
        after = [each for each in way if each not in sources and not set(sources).isdisjoint(ancestry([each])[0])]
        if bent := [each for each in after if not self._is_affine(each)]:
            return findings.nonlinear_on_spikes(bent, bias)
        values = torch.cat([replay.value(each).flatten() for each in sources])
        return findings.biased_encoder(float(values.min()), float(values.max()), bias, port)

    def _is_affine(self, node: Node) -> bool:
        return is_linear(node, self.folded.graph) or node.op in ("add", "sub", "batch_norm")

    def _is_steady(self, node: Node, run: Firings) -> bool:
        """Whether the first steps' current is that of all the steps."""
        firings = [run.layers[site] for site in self.folded.sites if site.current is node]
        errors = [
            relative_error(current * firing.steps / steps, firing.current)
            for firing in firings
            for steps, (current, _) in firing.earlier.items()
        ]
        return max(errors, default=math.inf) <= FOLD_LIMIT

    def _real(self, run: Firings) -> dict[Node, torch.Tensor]:
        real = {site.current: run.layers[site].current for site in self.folded.sites}
        real |= {node: run.outputs[path] for path, node in self.folded.graph.outputs.items()}
        return {node: value.double().flatten() for node, value in real.items()}

    def _replay(self, run: Firings) -> Replay:
        spikes = {site.spikes: run.layers[site].output.reshape(site.spikes.shape) for site in self.folded.sites}

        def given(node: Node) -> torch.Tensor | None:
            if node.kind == "weight":
                return self.stepper.program.tensor(node.name).detach()
            return self.stepper.batch[node.name] if node.kind == "input" else spikes.get(node)

        return Replay(given)
