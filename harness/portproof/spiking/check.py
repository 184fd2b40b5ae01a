"""The architecture, weights and forward checks for a port that runs in time steps.

Three things are shown. The folded port is the reference, apart from the activations. The real port's totals are the
folded port's. And each layer of neurons adds up to its activation. Then the real outputs are compared.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.forward import table
from portproof.checks.passes import AlignedPass
from portproof.checks.real import FLOOR
from portproof.checks.references import tensors
from portproof.diagnose import architecture, folding
from portproof.errors import UserError
from portproof.ir.node import Node
from portproof.ir.replay import Replay
from portproof.mapping import inputs
from portproof.mapping.matching import relative_error
from portproof.report.finding import MODEL_CHECKS, Finding, LayerRow, Outcome
from portproof.report.text import some_of
from portproof.spiking import findings, layers
from portproof.spiking.firing import Run, Stepper
from portproof.spiking.folding import Site
from portproof.spiking.neurons import OtherSteps
from portproof.spiking.passes import FoldedPasses, NoNeurons
from portproof.spiking.recording import NEURON
from portproof.spiking.terms import Unfoldable
from portproof.spiking.totals import FOLD_LIMIT, Totals
from portproof.spiking.transfer import Bench, Flaw, Target, flaw_in_network

SHRINKS = 0.8  # from T/4 to T steps a rate's error falls to a quarter, and a random encoder's to a half
USELESS = 0.2  # with no tolerance given, the error at which a rate code fails although it shrinks


def check(comparison: Comparison) -> Outcome:
    passes = FoldedPasses(
        comparison.reference, comparison.port, comparison.settings, comparison.options.seed, comparison.diagnostician
    )
    comparison.passes = passes
    try:
        aligned = passes.align("eval")
    except OtherSteps as problem:
        raise UserError(str(problem)) from problem
    except NoNeurons:
        reason = (
            "[time] is set, but no module of the port acts as a spiking neuron. Give each layer of neurons an "
            "nn.Module that takes the current and returns spikes of the same shape."
        )
        return Outcome(incomplete=dict.fromkeys(MODEL_CHECKS, reason))
    except Unfoldable as problem:
        places = problem.node.origin.places
        at = f" at {places[0].file.rpartition('/')[2]}:{places[0].line}" if places else ""
        outcome = Outcome(
            incomplete=dict.fromkeys(MODEL_CHECKS, f"The sum over time can't be followed{at}: {problem}.")
        )
        if problem.node.op == NEURON:
            outcome.findings.append(findings.steps_left_out(str(problem), problem.outputs, comparison.port))
        return outcome
    return _Check(comparison, passes, aligned).outcome()


class _Check:
    def __init__(self, comparison: Comparison, passes: FoldedPasses, aligned: AlignedPass) -> None:
        self.comparison, self.port, self.aligned, self.alignment = (
            comparison,
            comparison.port,
            aligned,
            aligned.alignment,
        )
        self.folded, ours = passes.folds[self.alignment.port.graph]
        self.theirs = passes.recordings.simplified
        self.weights = functools.cache(lambda name: passes.recordings.weight(name, "built").float())
        self.inputs = passes.recordings.inputs("eval")
        self.pairs = {pair.site: pair for pair in layers.pair_sites(aligned, self.folded, ours, self.theirs)}
        self.targets = {site: pair.target(self.weights) for site, pair in self.pairs.items()}
        self.tolerance = comparison.settings.tolerance.get("forward", 0.0)
        clock = passes.clock
        self.stepper = Stepper(self.port, self.alignment.inputs, self.folded.sites, clock.steps, clock.unit)

    def outcome(self) -> Outcome:
        alignment, comparison = self.alignment, self.comparison
        diagnoses = [*architecture.misfits(alignment), *alignment.diagnoses, *architecture.untied(alignment)]
        diagnoses += architecture.missing_outputs(alignment, comparison.input_axes)
        found = folding.findings([folding.Located(each, alignment) for each in diagnoses], "forward")
        found = [findings.in_time_terms(each, self.stepper.steps, self.stepper.unit) for each in found]
        found += [findings.scrambled_steps(*nodes, not alignment.excused) for nodes in self.folded.scrambled[:1]]
        found += findings.miscounted_biases(self.folded.miscounted, self.stepper.steps, not alignment.excused)
        outcome = Outcome(findings=[*found, *architecture.notes(alignment, self.aligned.cancelled)])
        if alignment.excused and not comparison.fails(found):
            outcome.incomplete["forward"] = "Shapes differ part of the way, so the rest could not be compared."
        if not found:  # neurons with no counterpart must at least pass on the values that reach them
            relu = Target(torch.relu, math.inf, is_quantised=False)
            self.targets = {site: self.targets.get(site, relu) for site in self.folded.sites}

        bench = self._bench()
        run = bench.stepper.run()
        reference = layers.reference_run(list(self.pairs.values()), run.firings, self.weights, Replay(self._leaf))
        flaws = dict(bench.flaws())
        flaws |= self._flaws_in_network(run, flaws, is_sound=not found)
        names = {site: pair.name for site, pair in self.pairs.items()}
        spiking = [*findings.neuron_findings(flaws, names, self.port)]
        spiking += Totals(self.folded, bench.stepper).findings(run, found, outcome)
        error = self._output_error(run, reference)
        if spiking and error <= self.tolerance and not any(each.check == "state" for each in spiking):
            outcome.remarks.append(f"Within the tolerance, at {error:.1e}: {spiking[0].message}")
            spiking, flaws = [], {}
        elif not found and not spiking:
            spiking += self._end_to_end(run, reference, error, outcome)
        elif not comparison.fails([*found, *spiking]):
            outcome.remarks.append("The real outputs were not compared, since accepted findings change them.")
        # A factor that was seen at the neurons themselves is their flaw.
        flawed = {site.module for site in flaws}
        kept = (each for each in outcome.findings if each.cause != "scale" or not flawed & set(each.port))
        outcome.findings = [*kept, *spiking]
        outcome.layers = self._rows(run, reference, flaws)
        return outcome

    def _leaf(self, node: Node) -> torch.Tensor | None:
        if node.kind == "weight":
            return self.weights(node.name)
        return self.inputs[node.name] if node.kind == "input" else None

    def _bench(self) -> Bench:
        """With the reference's weights loaded, and from the better start if the first sample's is not the others'."""
        links = {site: link for site, pair in self.pairs.items() if (link := layers.threshold_link(pair, self.port))}
        own = self._bench_from_best_start()
        moved = False
        for site, link in links.items():
            ours, theirs = link.both(self.port.built[link.port.leaf.name], self.weights(link.reference.leaf.name))
            is_equal = torch.allclose(ours.float(), theirs)
            # A threshold that is stored in other units, and works, is not the reference's to overwrite.
            if (is_equal or site in own.failing) and not self.comparison.mapping.of(link.port.leaf):
                self.comparison.mapping.add(link)
                moved |= not is_equal
        return self._bench_from_best_start() if moved else own

    def _bench_from_best_start(self) -> Bench:
        self.port.load(self.comparison.weights("built"))
        first = Bench(self.stepper, self.targets, self.stepper.run().firings)
        if not first.failing:
            return first
        warmed = replace(self.stepper, warmed=True)
        later = Bench(warmed, self.targets, warmed.run().firings)
        return later if len(later.failing) < len(first.failing) else first

    def _flaws_in_network(self, run: Run, known: dict[Site, Flaw], is_sound: bool) -> dict[Site, Flaw]:
        """A fault elsewhere changes when a neuron's current comes, so then only a neuron's own limits count."""
        flaws = {}
        for site, target in self.targets.items():
            flaw = None if known else flaw_in_network(target, run.firings[site], self.stepper.unit)
            if flaw and (is_sound or flaw.is_inherent):
                flaws[site] = flaw
        return flaws

    def _output_error(self, run: Run, reference: Replay) -> float:
        ours, theirs = self.alignment.port.graph, self.alignment.reference.graph
        paths = inputs.paired_paths(ours.outputs, theirs.outputs, self.comparison.input_axes)
        outputs = self.theirs.graph.outputs
        errors = [
            goal.error(run.outputs[paths[goal.name]].float(), reference.value(outputs[goal.name]))
            for goal in self.alignment.goals
        ]
        return max(errors, default=math.inf)

    def _end_to_end(self, run: Run, reference: Replay, error: float, outcome: Outcome) -> Iterator[Finding]:
        if not self._is_true_to_reference(reference):
            outcome.incomplete["forward"] = "portproof's copy of the reference's graph does not give its real outputs."
            return
        if error <= FLOOR:
            return
        steps, shown = self.stepper.steps, error if math.isfinite(error) else None
        paired = {pair.activation for pair in self.pairs.values()}
        is_rate_coded = bool(self.folded.encoded) or not all(target.is_quantised for target in self.targets.values())
        if not is_rate_coded or any(each.is_quantised and each not in paired for each in self.theirs.activations):
            if error > self.tolerance:
                message = f"Every layer of neurons agrees, but the real port's result is off by {error:.1e}."
                fix = "Check that each of the reference's activations has a layer of neurons in the same place."
                yield findings.too_far(message, fix, "unexplained", shown, self.port)
            return
        by_steps: dict[int, float] = {}
        for site, firing in run.firings.items():
            for after, distance in layers.distances(self.pairs.get(site), firing, reference):
                by_steps[after] = by_steps.get(after, 0.0) + distance / len(run.firings)
        trend = ", ".join(f"{distance:.1e} after {after} steps" for after, distance in by_steps.items())
        said = f"The rate code is approximate: the output is off by {error:.1e}."
        said += f" The layers' mean L1 is {trend}." * bool(trend)
        has_trend = len(by_steps) >= 3
        shrinks = has_trend and by_steps[steps] <= SHRINKS * by_steps[steps // 4]
        if error <= self.tolerance or (shrinks and not self.tolerance and error <= USELESS):
            outcome.remarks.append(said)
        elif not has_trend and not self.tolerance and error <= USELESS:
            outcome.incomplete["forward"] = (
                f"{said} To see whether that shrinks takes 4 steps or more. "
                "Run more, or state the error that you allow as `[tolerance] forward`."
            )
        elif shrinks or not has_trend:
            fix = "The error shrinks as it should. " * shrinks
            fix += "Run more steps, or allow for it with `[tolerance] forward`."
            yield findings.too_far(said, fix, "activation", shown, self.port)
        else:
            silent = [site.module for site, firing in run.firings.items() if not firing.spikes.any()]
            fix = "The error stays as the steps go on. Set each threshold to its layer's largest activation"
            fix += f"; {some_of(silent, 2)} never fired." if silent else "."
            yield findings.too_far(said, fix, "activation", shown, self.port)

    def _is_true_to_reference(self, settled: Replay) -> bool:
        """Whether the replayed reference gives the real one's outputs. A value on a threshold may go either way."""
        observed = self.comparison.reference.observed("eval", "built")
        if observed is None:
            return False
        real, outputs = tensors(observed.outputs), self.theirs.graph.outputs
        plain = Replay(self._leaf)
        for replay in (settled, plain):
            if all(
                relative_error(replay.value(node), real[path].float()) <= FOLD_LIMIT for path, node in outputs.items()
            ):
                return True
        sources = {site: pair.to_port(plain.value(pair.activation.source)) for site, pair in self.pairs.items()}
        return any(self.targets[site].has_ties(current) for site, current in sources.items())

    def _rows(self, run: Run, reference: Replay, flaws: dict[Site, Flaw]) -> list[LayerRow]:
        pictures = self.comparison.options.pictures
        rows = table.rows(self.aligned, pictures)
        units = [unit for unit in self.alignment.port.units if unit.weights]
        starts = iter(unit.site.index for unit in units)
        placed: list[tuple[float, LayerRow]] = []
        for row in rows:
            placed.append((next(starts) if row.port else placed[-1][0] if placed else -1, row))
        for position, node in enumerate(self.folded.graph.live):
            for site in (site for site in self.folded.sites if site.spikes is node):
                row = layers.row(site, self.pairs.get(site), run.firings[site], reference, site in flaws, pictures)
                if site in self.targets:
                    firing = run.firings[site]
                    row = replace(row, error=min(self.targets[site].error(firing.current, firing.output), 1e9))
                placed.append((position, row))
        return [row for _, row in sorted(placed, key=lambda item: item[0])]
