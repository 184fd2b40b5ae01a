"""The real port's outputs against the real reference's, where a rate code's are only approximate."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.forward import outputs
from portproof.checks.forward.check import RECORD_AGAIN
from portproof.checks.judging import WEIGHTS
from portproof.checks.real import FLOOR, in_port_layout
from portproof.errors import UserError
from portproof.frontends.reference import tensors
from portproof.ir.node import Node
from portproof.ir.reference import Observation, WeightSet
from portproof.ir.replay import Replay
from portproof.ledger.distance import distance
from portproof.ledger.ledger import Obligation
from portproof.mapping.inputs import paired_paths
from portproof.report.finding import MODEL_CHECKS, Outcome, Severity
from portproof.report.text import some_of
from portproof.spiking import findings, layers
from portproof.spiking.activations import Weights
from portproof.spiking.firing import Firings
from portproof.spiking.folding import NeuronLayer
from portproof.spiking.passes import Simplified

SHRINKS = 0.8  # from T/4 to T steps a rate's error falls to a quarter, and a random encoder's to a half
SMALL = 0.1  # with no tolerance given, the most that a rate code may be off for a mere warning
UNFOLLOWED = "portproof's copy of the reference's graph does not give its real outputs."
_ALLOW = "Run more steps, or state the error that you allow as `[tolerance] forward`."


def _observed(comparison: Comparison, which: WeightSet = "built") -> Observation:
    observed = comparison.reference.observed("eval", which)
    if observed is None:
        raise UserError(f"Spiking neurons are compared on the reference's {WEIGHTS[which]}. {RECORD_AGAIN}")
    return observed


def owed(comparison: Comparison) -> dict[str, Obligation]:
    """Neurons are calibrated to the weights as built, and would fall silent or saturate with others."""
    return outputs.owed(comparison.ledger, "eval", "built", replace(_observed(comparison), texts={}))


class RealOutputs:
    def __init__(
        self,
        comparison: Comparison,
        theirs: Simplified,
        pairs: Mapping[NeuronLayer, layers.Pair],
        weights: Weights,
        run: Firings,
    ) -> None:
        self.comparison, self.theirs, self.pairs, self.weights, self.run = comparison, theirs, pairs, weights, run
        self.tolerance = comparison.settings.tolerance.get("forward", 0.0)
        self.plain = self._twin("built")
        self.settled = layers.reference_run(list(pairs.values()), run.layers, weights, self.plain)

    def _twin(self, which: WeightSet) -> Replay:
        givens = self.comparison.passes.recordings.givens("eval", _observed(self.comparison, which), which)
        leaves = {"input": givens.inputs, "draw": givens.draws, "opaque": givens.opaque}

        def leaf(node: Node) -> torch.Tensor | None:
            return givens.weight(node.name) if node.kind == "weight" else leaves.get(node.kind, {}).get(node.name)

        return Replay(leaf)

    def _gives(self, replay: Replay, which: WeightSet) -> bool:
        real, ends = _observed(self.comparison, which).outputs, self.theirs.graph.outputs
        return all(distance(replay.value(node), real[path]) <= 3 * FLOOR for path, node in ends.items())

    @functools.cached_property
    def has_ties(self) -> bool:
        return any(
            pair.target(self.weights).has_ties(pair.to_port(self.plain.value(pair.activation.source)))
            for pair in self.pairs.values()
        )

    @functools.cached_property
    def twin_follows(self) -> bool:
        """A value on a threshold may take either level. Then the twin must prove itself on other weights."""
        is_direct = self._gives(self.plain, "built") or self._gives(self.settled, "built")
        return is_direct or (self.has_ties and self._gives(self._twin("probe"), "probe"))

    @functools.cached_property
    def _compared(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """By path: the port's output, and the real reference's or, if nearer, its twin's with the ties settled."""
        ours, real = self.run.outputs, tensors(_observed(self.comparison).outputs)
        paths, found = paired_paths(ours, real, self.comparison.input_axes), {}
        for path, value in real.items():
            port = ours[paths[path]].float() if path in paths else torch.empty(0)
            options = [
                value,
                *[self.settled.value(self.theirs.graph.outputs[path])] * (self.has_ties and self.twin_follows),
            ]
            options = [in_port_layout(self.comparison, port, each) for each in options]
            found[path] = port, min(options, key=functools.partial(distance, port))
        return found

    @functools.cached_property
    def error(self) -> float:
        return max(distance(*pair) for pair in self._compared.values())

    def measure(self, outcome: Outcome, is_exact: bool) -> None:
        """`is_exact` is false for a rate code."""
        comparison, entries = self.comparison, owed(self.comparison)
        earlier = comparison.differing(*MODEL_CHECKS) | {key for each in outcome.findings for key in each.explains}
        for path, entry in entries.items():
            entry.compare(*self._compared[path], max(FLOOR, self.tolerance))
            entry.follows |= earlier
        wrong = [entry for entry in entries.values() if entry.differs]
        paired = {pair.activation for pair in self.pairs.values()}
        is_exact |= any(each.is_quantised and each not in paired for each in self.theirs.activations)
        if not self.twin_follows:
            for entry in wrong:
                entry.doubt(UNFOLLOWED)
        elif not earlier and not is_exact and self.error > FLOOR:
            self._of_a_rate_code(outcome, wrong)
        elif not earlier and wrong:
            message = f"Every layer of neurons agrees, but the real port's result is off by {self.error:.1e}."
            fix = "Check that each of the reference's activations has a layer of neurons in the same place."
            finding = findings.on_the_whole(message, fix, "unexplained", self.error, comparison.port)
            outcome.findings.append(finding.explaining(*wrong))

    def _of_a_rate_code(self, outcome: Outcome, wrong: list[Obligation]) -> None:
        firings, by_steps = self.run.layers, dict[int, float]()
        for site, firing in firings.items():
            for after, gap in layers.distances(self.pairs.get(site), firing, self.settled):
                by_steps[after] = by_steps.get(after, 0.0) + gap / len(firings)
        trend = ", ".join(f"{gap:.1e} after {after} steps" for after, gap in by_steps.items())
        said = f"The rate code is approximate: the output is off by {self.error:.1e}. The layers' mean L1 is {trend}."
        stays = len(by_steps) >= 3 and by_steps[max(by_steps)] > SHRINKS * by_steps[min(by_steps)]
        is_small = len(by_steps) >= 3 and self.error <= SMALL
        if not wrong:
            outcome.remarks.append(said)
        elif not (stays or is_small or self.tolerance) and math.isfinite(self.error):
            for entry in wrong:
                entry.doubt(f"{said} {_ALLOW}")
        else:
            silent = [site.module for site, firing in firings.items() if not firing.spikes.any()]
            fix = "The error stays as the steps go on. Set each threshold to its layer's largest activation"
            fix += f"; {some_of(silent, 2)} never fired." if silent else "."
            finding = findings.on_the_whole(
                said, fix if stays else _ALLOW, "activation", self.error, self.comparison.port
            )
            severity: Severity = "error" if stays or self.tolerance or not is_small else "warning"
            outcome.findings.append(replace(finding, severity=severity, confirmed=stays).explaining(*wrong))
