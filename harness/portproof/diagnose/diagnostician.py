"""Diagnosis as the checks call it: from what they measured to findings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from portproof.checks.comparison import Comparison
from portproof.checks.diagnostician import Diagnostician
from portproof.checks.losses.backward import Backward, Mismatch
from portproof.checks.passes import AlignedPass
from portproof.diagnose import architecture, folding, gradients, inference, statistics
from portproof.diagnose.folding import Located
from portproof.diagnose.order import SWAPPED_OUTPUTS
from portproof.diagnose.randomness import SAMPLING
from portproof.diagnose.search import Search
from portproof.diagnose.swaps import as_one_swap
from portproof.errors import UserError
from portproof.ir.lines import interleaved
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.report.finding import Finding
from portproof.report.text import some_of


class ByCause(Diagnostician):
    def __init__(self) -> None:
        self._search = Search()
        self._told: list[Located] = []  # the diagnoses behind the findings so far

    def explain(self, segment: Segment) -> Diagnosis:
        return self._search.explain(segment)

    def repeat(self, segment: Segment) -> Diagnosis | None:
        return self._search.repeat(segment)

    def of_pass(
        self, comparison: Comparison, alignment: Alignment, diagnoses: Sequence[Diagnosis], check: str
    ) -> list[Finding]:
        diagnoses = [*architecture.misfits(alignment), *diagnoses, *architecture.untied(alignment)]
        diagnoses = [inference.with_hint(alignment, each) for each in diagnoses]
        if alignment.pass_name != "losses" and alignment.port.graph.outputs and not comparison.options.partial:
            diagnoses += architecture.missing_outputs(alignment, comparison.input_axes)
        located = folding.unseen(alignment, diagnoses, self._told, comparison.fails(comparison.findings))
        self._told += located
        findings = folding.findings(located, check)
        if alignment.pass_name == "eval":
            findings = [_with_unused_module(comparison, alignment, finding) for finding in findings]
        if (
            alignment.pass_name == "eval"
            and any(map(_is_sampling, findings))
            and _samples_alike_in_training(comparison)
        ):
            findings = list(map(_as_a_mode, findings))
        return findings

    def of_terms(self, aligned: AlignedPass, findings: list[Finding]) -> list[Finding]:
        if (swap := as_one_swap(aligned, findings)) is None:
            return findings
        is_told = any(each.diagnosis.alike == SWAPPED_OUTPUTS for each in self._told)
        return [swap] * (not is_told) + [each for each in findings if not each.cause.startswith("loss-")]

    def of_stored_state(self, aligned: AlignedPass, names: Sequence[str]) -> Mapping[Finding, Sequence[str]]:
        alignment = aligned.alignment
        found = list(statistics.differences(aligned.sweep, names))
        findings = folding.findings([Located(diagnosis, alignment) for _, diagnosis in found], "forward")
        layers = {name: alignment.port.node_name(diagnosis.blamed[0]) for name, diagnosis in found}
        return {finding: [name for name in layers if layers[name] in finding.port] for finding in findings}

    def of_gradients(self, backward: Backward, mismatches: list[Mismatch], tolerance: float) -> list[Finding]:
        diagnoses = gradients.explain(backward, mismatches, tolerance)
        return folding.findings([Located(each, backward.sweep.alignment) for each in diagnoses], "gradients")

    def notes(self, aligned: AlignedPass) -> list[Finding]:
        return list(architecture.notes(aligned.alignment, aligned.cancelled))


def _is_sampling(told: Finding | Diagnosis) -> bool:
    return SAMPLING in (told.port_does, told.reference_does)


def _samples_alike_in_training(comparison: Comparison) -> bool:
    try:
        has_training = "train" in comparison.reference.passes
        return has_training and not any(map(_is_sampling, comparison.passes.align("train").alignment.diagnoses))
    except UserError:
        return False


def _as_a_mode(finding: Finding) -> Finding:
    """Noise that one side lacks in evaluation mode, when both have it in training."""
    if not _is_sampling(finding):
        return finding
    is_ours = finding.port_does == SAMPLING
    message = (
        f"Only the {'port' if is_ours else 'reference'} adds noise in evaluation mode, at {some_of(finding.port, 2)}."
    )
    fix = "Add the noise only if self.training." if is_ours else "Add the noise whatever self.training is."
    return replace(finding, cause="mode", check="forward", message=message, fix=fix)


def _with_unused_module(comparison: Comparison, alignment: Alignment, finding: Finding) -> Finding:
    """A missing layer is often built, and then left out of forward, or called for nothing."""
    graph = alignment.port.graph
    used = {node.name for node in graph.leaves("weight")}
    idle = [weight for weight in comparison.port.weights.values() if weight.name not in used]
    wanted = [
        sorted(weight.shape) for weight in comparison.reference.weights.values() if weight.layer in finding.reference
    ]
    idle = [weight for weight in idle if sorted(weight.shape) in wanted]
    layers = list(dict.fromkeys(weight.layer for weight in idle))
    if finding.cause != "missing-layer" or not layers:
        return finding
    read = {item.name: node.origin for node in graph.discarded for item in node.inputs if item.kind == "weight"}
    calls = {weight.layer: read[weight.name] for weight in idle if weight.name in read}
    if calls:
        last = max(calls.values(), key=lambda origin: origin.number)
        return replace(
            finding,
            fix=f"The port calls {some_of(list(calls), 2)}, but no output depends on the result. Pass it on.",
            where=interleaved([finding.where, last.places[:1]]),
        )
    return replace(
        finding, fix=f"{finding.fix} The port builds {some_of(layers, 2)}, of that shape, but never calls it."
    )
