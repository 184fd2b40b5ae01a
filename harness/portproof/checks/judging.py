"""Judging one pass: the real port against the real reference, then each layer alone, then whose fault it is."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.passes import EXTREME_TOLERANCE, AlignedPass
from portproof.checks.real import FLOOR, RealRun, held, in_port_layout, nudged
from portproof.frontends.reference import tensors
from portproof.ir.node import Node
from portproof.ir.reference import Observation, PassName, WeightSet
from portproof.ir.replay import Replay, ReplayError
from portproof.ledger.ledger import Obligation
from portproof.mapping import doubt
from portproof.mapping.alignment import Alignment, Leaves
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.effects import free_run
from portproof.mapping.matching import ROUNDING
from portproof.mapping.probe import Probe
from portproof.observe.record.draws import SharedDraws
from portproof.report.finding import MODEL_CHECKS, Finding, Outcome
from portproof.report.text import error_text, some_of
from portproof_shared.lazy import Lazy

MODES = {"eval": "evaluation mode", "train": "training mode", "resized": "a second input size", "losses": "the loss"}
WEIGHTS = {"probe": "probe weights", "built": "weights as built", "quiet": "quiet weights", "loud": "loud weights"}
# What the pairing of weights shows by itself, whatever the twin computes.
_BY_COUNT = ("extra-layer", "missing-layer", "layer-shape", "bias")
_MORE = "More layers differ than could be explained. Mend these errors, and run again."

Measured = Mapping[WeightSet, list[Obligation]]  # the real port's results against the real reference's


def observed_probe(comparison: Comparison, aligned: AlignedPass, which: WeightSet, direction: int = 0) -> Probe:
    """The twin, on the very leaves with which the real reference ran."""
    name, reference = aligned.alignment.pass_name, comparison.reference
    givens = comparison.passes.recordings.givens(name, reference.observed(name, which), which)
    weights = nudged(Lazy(reference.weights, givens.weight), direction, comparison.precision)
    return Probe(aligned.alignment.reference, replace(givens, weight=weights.__getitem__))


def twin_follows(comparison: Comparison, aligned: AlignedPass) -> bool:
    """Whether the reference's graph, as replayed here, computes what the real framework did."""
    graph, name = aligned.alignment.reference.graph, aligned.alignment.pass_name
    sets: tuple[WeightSet, ...] = ("probe", "built")
    for which in sets:
        observed = comparison.reference.observed(name, which)
        if observed is None or not is_repeatable(aligned.alignment, observed):
            continue
        owed, twin = Obligation("", ""), functools.cache(functools.partial(observed_probe, comparison, aligned, which))
        try:
            for path, expected in tensors(observed.outputs).items():
                value = functools.partial(_value, twin, graph.outputs[path])
                held(comparison, owed, value, expected, 3 * FLOOR, ceiling=math.inf)
        except ReplayError:
            return False
        if owed.agrees or owed.differs:
            return owed.agrees
    return False


def _value(replay: Callable[[int], Probe | Replay], node: Node, direction: int) -> torch.Tensor:
    return replay(direction).value(node)


def is_repeatable(alignment: Alignment, observed: Observation) -> bool:
    return all(
        node.name in observed.draws or node.value is not None for node in alignment.reference.graph.leaves("draw")
    )


def tolerance_of(comparison: Comparison, name: PassName, which: WeightSet = "probe") -> float:
    stated = comparison.settings.tolerance
    floor = EXTREME_TOLERANCE if which in ("quiet", "loud") else FLOOR
    return max(floor, stated.get("forward", 0), stated.get("losses", 0) if name == "losses" else 0)


def drop_undecided(comparison: Comparison, name: PassName, measured: Measured, layers_agree: bool = False) -> None:
    """On some weights the reference gives NaN, or magnifies rounding past use. Another set has to decide, then."""
    for alike in zip(*measured.values(), strict=False):
        is_decided = any(each.agrees or each.differs for each in alike)
        for each in alike:
            is_chaotic = each.entry.error is not None and name != "eval" and layers_agree
            if each.entry.status == "unmeasured" and (is_decided or is_chaotic):
                comparison.ledger.skip(each.entry.check, each.entry.subject, each.entry.reason)


class Judge:
    def __init__(self, comparison: Comparison, aligned: AlignedPass, check: str, follows: bool | None = None) -> None:
        """`follows` says whether the twin does, if that has been settled on another graph than the aligned one."""
        self.comparison, self.aligned, self.alignment, self.check = comparison, aligned, aligned.alignment, check
        self.name, self.mode = self.alignment.pass_name, MODES[self.alignment.pass_name]
        self.twin_follows = twin_follows(comparison, aligned) if follows is None else follows

    @property
    def sees_extremes(self) -> bool:
        """Whether the sweeps on quiet and loud weights stand for the real models."""
        alignment = self.alignment
        is_whole = not (
            alignment.reference.graph.leaves("opaque") or alignment.port.graph.escapes or alignment.unexamined
        )
        return self.twin_follows and is_whole and not self.aligned.lacks_extremes

    def judge(
        self, measured: Measured, outcome: Outcome, retold: Callable[[list[Finding]], list[Finding]] = list
    ) -> bool:
        """Settle the layers' entry, and account for each difference. False if the mapping is in doubt."""
        comparison, alignment, ledger = self.comparison, self.alignment, self.comparison.ledger
        earlier = comparison.differing(*MODEL_CHECKS) - {each.key for owed in measured.values() for each in owed}
        wrong = [each for owed in measured.values() for each in owed if each.differs]
        if wrong and not alignment.diagnoses and self.twin_follows and self.aligned.is_replayable:
            which = next(which for which, owed in measured.items() if wrong[0] in owed)
            limit = EXTREME_TOLERANCE if which in ("quiet", "loud") else ROUNDING
            comparison.passes.sweep_again(self.aligned, observed_probe(comparison, self.aligned, which), limit)
        is_shown_right = not wrong and any(each.agrees for owed in measured.values() for each in owed)
        layers = self._layers(is_shown_right)
        drop_undecided(comparison, self.name, measured, layers.agrees)
        wrong += [layers] * layers.differs

        certain = [each for each in alignment.diagnoses if self._is_certain(each)]
        if wrong and not certain and (alignment.diagnoses or doubt.could_be_mapped(alignment)):
            for each in wrong:
                each.doubt(doubt.pairs_to_paste(alignment) if alignment.undecided else doubt.reason(alignment))
            return False
        findings = retold(comparison.diagnostician.of_pass(comparison, alignment, certain, self.check))
        findings = [each.explaining(*wrong) for each in findings]
        if alignment.diagnoses or alignment.unexamined or comparison.fails(comparison.findings):
            for each in wrong:
                each.follows |= earlier
        if wrong and not findings and not wrong[0].follows and not alignment.diagnoses:
            findings = [self._unexplained(wrong[0]).explaining(*wrong)]
        structural = [each for each in findings if each.check == "architecture"]
        if self.check == "forward":
            outcome.observed(ledger.owe("architecture", f"layers and wiring, {self.mode}"), structural)
        outcome.findings += [each for each in findings if self.check != "forward" or each not in structural]
        if (alignment.is_cut_short or len(certain) < len(alignment.diagnoses)) and findings:
            outcome.remarks += [_MORE] * (_MORE not in outcome.remarks)
        if alignment.undecided and findings:
            ledger.owe("weights", "layers that fit each other").leave(doubt.pairs_to_paste(alignment))
        is_accounted_for = wrong and (findings or wrong[0].follows)
        if is_accounted_for and not comparison.fails([*comparison.findings, *outcome.findings]):
            self.apart_from_accepted()
        return True

    def _layers(self, is_shown_right: bool) -> Obligation:
        alignment, ledger = self.alignment, self.comparison.ledger
        layers = ledger.owe(self.check, f"each {'term' if self.name == 'losses' else 'layer'} alone, {self.mode}")
        if not self.twin_follows or (alignment.unexamined and is_shown_right):
            ledger.skip(
                *layers.key, "portproof's copy of the reference can't follow it. The real models were compared."
            )
            if is_shown_right:
                alignment.diagnoses.clear()
                alignment.patches.clear()
        elif alignment.diagnoses or alignment.unexamined:
            errors = [each.error for each in alignment.diagnoses if each.error and each.error > self.aligned.tolerance]
            layers.hold(max(errors, default=math.inf), self.aligned.tolerance)
        else:
            errors = [cut.error for cut in alignment.cuts.values() if not math.isnan(cut.error)]
            layers.hold(max(errors, default=0.0), self.aligned.tolerance)
        return layers

    def _is_certain(self, diagnosis: Diagnosis) -> bool:
        return doubt.is_certain(self.alignment, diagnosis) and (self.twin_follows or diagnosis.cause in _BY_COUNT)

    def _unexplained(self, wrong: Obligation) -> Finding:
        port = self.comparison.port
        function = "losses" if self.name == "losses" else "forward" if port.functions.has("forward") else "build"
        place, entry = port.functions.place(function), wrong.entry
        error = entry.error if entry.error is not None and math.isfinite(entry.error) else None
        by = f" by {error_text(error)} (limit {error_text(entry.limit)})" if error else ""
        return Finding(
            "unexplained",
            "error",
            self.check,
            f"No recorded layer differs, but the real port does{by}: {entry.subject}.",
            "Look for what a recording can't see: work in NumPy or in Python, weights copied at construction, "
            "integer overflow, or random numbers from outside PyTorch.",
            confirmed=True,
            where=port.constructed("")[:1] if place.library else (place,),
            error=error,
        )

    def apart_from_accepted(self) -> None:
        """An accepted finding waives only itself: the real port must be its recording, and that must agree with the
        real reference once the accepted fixes are applied."""
        comparison, alignment, ledger = self.comparison, self.alignment, self.comparison.ledger
        mended = ledger.owe(self.check, f"{self.mode}, with the accepted fixes applied")
        recorded = ledger.owe(self.check, f"{self.mode}, the real port against its recording")
        observed = comparison.reference.observed(self.name, "probe")
        if alignment.unexamined or observed is None or not self.twin_follows:
            names = [alignment.port.name(unit) for unit in alignment.port.units if unit.end in alignment.unexamined]
            reason = f"In {self.mode}, nothing from {some_of(names, 1) or 'the accepted finding'} on could be compared."
            for each in (mended, recorded):
                each.leave(reason)
            return
        probes = functools.cache(functools.partial(observed_probe, comparison, self.aligned, "probe"))
        fixed = functools.cache(lambda way: free_run(alignment, probes(way), with_fixes=True))
        limit = tolerance_of(comparison, self.name)
        with _leaving(mended, recorded):
            for goal in alignment.goals:
                expected = in_port_layout(comparison, fixed(0).value(goal.end), probes(0).value(goal.reference))
                held(
                    comparison,
                    mended,
                    functools.partial(_value, fixed, goal.end),
                    expected,
                    limit,
                )
            real, leaves = RealRun(comparison, self.name, "probe", observed), Leaves(alignment, probes(0))
            replay = Replay(lambda node: real.weights[node.name] if node.kind == "weight" else leaves(node))
            samples = {int(node.name): replay.value(node) for node in alignment.port.graph.leaves("draw")}

            def result(path: str, way: int) -> torch.Tensor:
                with SharedDraws(samples):
                    return real.result(way).outputs[path]

            for path, node in alignment.port.graph.outputs.items():
                held(comparison, recorded, functools.partial(result, path), replay.value(node), limit)


@contextlib.contextmanager
def _leaving(*owed: Obligation) -> Iterator[None]:
    try:
        yield
    except ReplayError as problem:
        for each in owed:
            each.leave(f"The port's recording could not be run again: {problem}")
