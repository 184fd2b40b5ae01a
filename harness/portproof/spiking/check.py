"""The architecture, weights and forward checks for a port that runs in time steps.

Four things are measured. The folded port is the reference, apart from the activations. The real port's totals are the
folded port's. Each layer of neurons adds up to its activation. And the real outputs agree.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.forward import table, weights
from portproof.checks.judging import MODES, Judge
from portproof.errors import UserError
from portproof.ledger.ledger import Obligation
from portproof.mapping import doubt
from portproof.report.finding import MODEL_CHECKS, Finding, LayerRow, Outcome
from portproof.spiking import findings, layers, outputs
from portproof.spiking.firing import Firings, Stepper
from portproof.spiking.folding import NeuronLayer
from portproof.spiking.neurons import NoNeurons, OtherSteps
from portproof.spiking.passes import FoldedPasses
from portproof.spiking.recording import NEURON
from portproof.spiking.response import Flaw, Responses, SpikeTarget, flaw_in_network
from portproof.spiking.terms import Unfoldable
from portproof.spiking.totals import Totals

_STRUCTURE = f"layers and wiring, {MODES['eval']}"
_COUNTED, _TOTALS = "each step counts once", "the real currents and outputs against their sums over time"


def declare(comparison: Comparison) -> None:
    ledger = comparison.ledger
    ledger.owe("architecture", _STRUCTURE)
    weights.declare(comparison)
    for subject in (_COUNTED, _TOTALS):
        ledger.owe("forward", subject)
    outputs.owed(comparison)
    ledger.skip("forward", MODES["train"], "With [time], only inference is compared.")
    if comparison.port.functions.has("losses") or comparison.reference.losses_source == "function":
        ledger.owe("losses", "total").leave(
            "With [time], only inference is compared: a surrogate gradient is not meant to equal the reference's. "
            "`portproof audit` checks a spiking network's training script."
        )


def check(comparison: Comparison) -> Outcome:
    outcome = Outcome()
    try:
        comparison.passes.align("eval")
    except OtherSteps as problem:
        raise UserError(str(problem)) from problem
    except (NoNeurons, Unfoldable) as problem:
        if isinstance(problem, Unfoldable) and problem.node.op == NEURON:
            left_out = findings.steps_left_out(problem, comparison.port)
            outcome.observed(comparison.ledger.owe("forward", _COUNTED), [left_out])
        for check in MODEL_CHECKS:
            comparison.ledger.leave(check, findings.obstacle(problem))
        return outcome
    _Check(comparison, outcome).run()
    return outcome


class _Judge(Judge):
    def apart_from_accepted(self) -> None:
        """The totals and the neurons are measured whatever has been accepted."""


class _Check:
    def __init__(self, comparison: Comparison, outcome: Outcome) -> None:
        passes = comparison.passes
        assert isinstance(passes, FoldedPasses)
        self.comparison, self.port, self.ledger, self.outcome = comparison, comparison.port, comparison.ledger, outcome
        self.aligned, self.clock, self.theirs = passes.align("eval"), passes.clock, passes.recordings.simplified
        self.folded, ours = passes.folds[self.aligned.alignment.port.graph]
        self.weights = functools.cache(lambda name: passes.recordings.weight(name, "built").float())
        self.pairs = {pair.site: pair for pair in layers.pair_sites(self.aligned, self.folded, ours, self.theirs)}
        self.targets = {site: pair.target(self.weights) for site, pair in self.pairs.items()}

    def run(self) -> None:
        comparison, alignment, folded = self.comparison, self.aligned.alignment, self.folded
        is_sound = not (alignment.diagnoses or alignment.unexamined or folded.scrambled or folded.miscounted)
        if is_sound:  # neurons with no counterpart must at least pass on the values that reach them
            relu = SpikeTarget(torch.relu, math.inf, is_quantised=False)
            self.targets = {site: self.targets.get(site, relu) for site in folded.sites}
        responses = self._responses()
        run = responses.stepper.run()
        real = outputs.RealOutputs(comparison, self.theirs, self.pairs, self.weights, run)
        flaws = dict(responses.flaws()) if real.twin_follows else {}
        if real.twin_follows and not flaws:
            flaws = self._flaws_in_network(run, is_sound)

        neurons = self._neurons(responses, flaws, real)
        self._layers(flaws, neurons, real.twin_follows)
        totals = Totals(folded, responses.stepper, self.ledger.owe("forward", _TOTALS))
        self.outcome.findings += totals.measure(run, self.outcome.findings, is_sound)
        is_exact = not folded.encoded and all(target.is_quantised for target in self.targets.values())
        real.measure(self.outcome, is_exact)
        weights.measure(comparison, self.outcome)
        self.outcome.findings += comparison.diagnostician.notes(self.aligned)
        self.outcome.layers = self._rows(run, real, flaws)

    def _neurons(
        self, responses: Responses, flaws: dict[NeuronLayer, Flaw], real: outputs.RealOutputs
    ) -> list[Obligation]:
        owed = {site: self.ledger.owe("forward", f"the neurons of {site.module}") for site in self.targets}
        for site, each in owed.items():
            if not real.twin_follows:
                each.leave(outputs.UNFOLLOWED)
            else:
                each.hold(*responses.miss(site))
                each.hold(max(flaws[site].error, 1e-9) if site in flaws else 0.0, 0.0)
        names = {site: pair.name for site, pair in self.pairs.items()}
        for finding, sites in findings.of_neurons(flaws, names, self.port):
            paired = [self.pairs[site].activation.result for site in sites if site in self.pairs]
            finding = replace(finding, reference_where=paired[0].origin.places[:1] if paired else ())
            # A tolerance allows for the error of an approximation, and not for a wrong neuron.
            is_allowed = flaws[sites[0]].is_approximation and real.error <= real.tolerance
            finding = replace(finding, severity="warning") if is_allowed else finding
            self.outcome.findings.append(finding.explaining(*map(owed.__getitem__, sites)))
        return [owed[site] for site in flaws]

    def _layers(self, flaws: dict[NeuronLayer, Flaw], neurons: list[Obligation], twin_follows: bool) -> None:
        """What lies between the neurons, once the steps are folded."""
        alignment, flawed = self.aligned.alignment, {site.module for site in flaws}

        def retold(found: list[Finding]) -> list[Finding]:
            """A factor that was seen at the neurons themselves is their flaw."""
            kept = [each for each in found if each.cause != "scale" or flawed.isdisjoint(each.port)]
            for each in self.ledger.of("forward") if len(kept) < len(found) else ():
                each.follows |= {other.key for other in neurons if each.differs and each not in neurons}
            return [findings.in_time_terms(each, self.clock) for each in kept]

        if not _Judge(self.comparison, self.aligned, "forward", twin_follows).judge({}, self.outcome, retold):
            self.ledger.owe("architecture", _STRUCTURE).leave(doubt.reason(alignment))
        counted = list(findings.of_counting(self.folded, self.clock.steps, not alignment.unexamined))
        self.outcome.observed(self.ledger.owe("forward", _COUNTED), counted)

    def _responses(self) -> Responses:
        """With the reference's weights loaded, its thresholds among them where the neurons' own don't work."""
        links = {site: link for site, pair in self.pairs.items() if (link := layers.threshold_link(pair, self.port))}
        own, moved = self._from_best_start(), False
        for site, link in links.items():
            ours, theirs = link.both(self.port.built[link.port.leaf.name], self.weights(link.reference.leaf.name))
            is_equal = torch.allclose(ours.float(), theirs)
            # A threshold that is stored in other units, and works, is not the reference's to overwrite.
            if (is_equal or site in own.failing) and not self.comparison.mapping.of(link.port.leaf):
                self.comparison.mapping.add(link)
                moved |= not is_equal
        return self._from_best_start() if moved else own

    def _from_best_start(self) -> Responses:
        """If the first sample starts otherwise than later ones, that is for the `state` check to say."""
        self.port.load(self.comparison.weights("built"))
        stepper = Stepper(
            self.port, self.aligned.alignment.inputs, self.folded.sites, self.clock.steps, self.clock.unit
        )
        first = Responses(stepper, self.targets)
        later = Responses(replace(stepper, warmed=True), self.targets) if first.failing else first
        return later if len(later.failing) < len(first.failing) else first

    def _flaws_in_network(self, run: Firings, is_sound: bool) -> dict[NeuronLayer, Flaw]:
        """A fault elsewhere changes when a neuron's current comes, so then only a neuron's own limits count."""
        found = {site: flaw_in_network(each, run.layers[site], self.clock.unit) for site, each in self.targets.items()}
        return {site: flaw for site, flaw in found.items() if flaw and (is_sound or flaw.is_inherent)}

    def _rows(self, run: Firings, real: outputs.RealOutputs, flaws: dict[NeuronLayer, Flaw]) -> list[LayerRow]:
        pictures, graph = self.comparison.options.pictures, self.folded.graph
        starts = (unit.site.index for unit in self.aligned.alignment.port.units if unit.weights)
        placed: list[tuple[float, LayerRow]] = []
        for row in table.rows(self.aligned, pictures):
            placed.append((next(starts) if row.port else placed[-1][0] if placed else -1, row))
        for site, firing in run.layers.items():
            row = layers.row(site, self.pairs.get(site), firing, real.settled, site in flaws, pictures)
            if site in self.targets:
                row = replace(row, error=min(self.targets[site].error(firing.current, firing.output), 1e9))
            placed.append((graph.live.index(site.spikes), row))
        return [row for _, row in sorted(placed, key=lambda item: item[0])]
