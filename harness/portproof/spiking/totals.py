"""Holding the folded graph, fed with the real spikes, to the real currents and outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from portproof.ir.node import Node, ancestry
from portproof.ir.replay import Replay, ReplayError
from portproof.mapping.matching import relative_error
from portproof.report.finding import Finding, Outcome
from portproof.spiking import findings
from portproof.spiking.firing import Run, Stepper
from portproof.spiking.folding import Folded, is_linear

FOLD_LIMIT = 1e-4
BIASED = 0.03  # an encoder's gain is itself known only to 0.02
_SEEDS = 16  # noise points one way in all of them once in 2**15 at worst


@dataclass(frozen=True)
class Totals:
    folded: Folded
    stepper: Stepper

    def findings(self, run: Run, found: list[Finding], outcome: Outcome) -> Iterator[Finding]:
        """`found` are the folded graph's own faults. What can't be followed makes `outcome` incomplete."""
        replay, spikes = self._replay(run), {site.spikes for site in self.folded.sites}
        blamed = {place for finding in found for place in finding.where}
        nonlinear: dict[Node, float] = {}
        encoded: dict[Node, list[Node]] = {}
        for node, value in self._real(run).items():
            way = ancestry([node], spikes.__contains__)[0]
            if not set(way).isdisjoint(self.folded.encoded):
                encoded[node] = way
                continue
            try:
                error = relative_error(value, replay.value(node).double().flatten())
            except ReplayError:
                error = math.inf
            suspects = [each for each in self.folded.nonlinear if each in way]
            if error > FOLD_LIMIT and suspects:
                nonlinear |= {each: error for each in suspects if blamed.isdisjoint(each.origin.places[:1])}
            elif error > FOLD_LIMIT and not found:
                outcome.incomplete["forward"] = _unfollowed(node)
        if nonlinear:
            yield findings.nonlinear_on_spikes(list(nonlinear), min(max(nonlinear.values()), 1e9))
        for node, way in () if found else encoded.items():
            try:
                finding = self._of_random_spikes(node, way, run)
            except ReplayError:
                outcome.incomplete["forward"] = _unfollowed(node)
                continue
            if finding:
                yield finding
                return

    def _of_random_spikes(self, node: Node, way: list[Node], run: Run) -> Finding | None:
        """They equal their rate only on average, so what counts is an error that neither steps nor seeds remove."""
        replay, port = self._replay(run), self.stepper.program
        expected = replay.value(node).double().flatten()
        noise = relative_error(self._real(run)[node], expected)
        if noise > BIASED and self._is_steady(node, run):
            return findings.drawn_once(noise, port)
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

    def _is_steady(self, node: Node, run: Run) -> bool:
        """Whether the first steps' current is that of all the steps."""
        firings = [run.firings[site] for site in self.folded.sites if site.current is node]
        errors = [
            relative_error(current * firing.steps / steps, firing.current)
            for firing in firings
            for steps, (current, _) in firing.earlier.items()
        ]
        return max(errors, default=math.inf) <= FOLD_LIMIT

    def _real(self, run: Run) -> dict[Node, torch.Tensor]:
        real = {site.current: run.firings[site].current for site in self.folded.sites}
        real |= {node: run.outputs[path] for path, node in self.folded.graph.outputs.items()}
        return {node: value.double().flatten() for node, value in real.items()}

    def _replay(self, run: Run) -> Replay:
        spikes = {site.spikes: run.firings[site].output.reshape(site.spikes.shape) for site in self.folded.sites}

        def given(node: Node) -> torch.Tensor | None:
            if node.kind == "weight":
                return self.stepper.program.tensor(node.name).detach()
            return self.stepper.batch[node.name] if node.kind == "input" else spikes.get(node)

        return Replay(given)


def _unfollowed(node: Node) -> str:
    return f"The steps before {node.origin.layer or 'the output'} could not be folded into one sum over time."
