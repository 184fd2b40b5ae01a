"""Diagnosis as the checks call it: from what they measured to findings."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from portproof.checks.comparison import Comparison
from portproof.checks.diagnostician import Diagnostician
from portproof.checks.losses.backward import Backward, GradientMismatch
from portproof.checks.passes import AlignedPass
from portproof.diagnose import folding, inference, notes, unexamined, ways
from portproof.diagnose.causes import gradient, layer_shape, layers, loss_missing, norm_momentum, wiring
from portproof.diagnose.causes.dropout import SAMPLING
from portproof.diagnose.causes.loss_swap import as_one_swap
from portproof.diagnose.folding import Located
from portproof.diagnose.search import Search
from portproof.diagnose.transplant import Transplants
from portproof.errors import UserError
from portproof.ir.node import Node
from portproof.ir.reference import PassName
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.report.finding import Finding
from portproof.source.edits import Replace

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _or_plainly(method: _Method) -> _Method:
    """A bug in a cause costs the explanation, and never the verdict."""

    @functools.wraps(method)
    def guarded(self: ByCause, *args: Any) -> Any:
        try:
            return method(self, *args)
        except UserError:
            raise
        except Exception:
            self.failures.append(traceback.format_exc())
            return getattr(Diagnostician, method.__name__)(self, *args)

    return cast(_Method, guarded)


class ByCause(Diagnostician):
    def __init__(self) -> None:
        super().__init__()
        self._search = Search()
        self._told: list[Located] = []  # the diagnoses behind the findings so far

    @_or_plainly
    def explain(self, segment: Segment) -> Diagnosis:
        return self._search.explain(segment)

    @_or_plainly
    def repeat(self, segment: Segment) -> Diagnosis | None:
        return self._search.repeat(segment)

    @_or_plainly
    def of_pass(
        self, comparison: Comparison, alignment: Alignment, diagnoses: Sequence[Diagnosis], check: str
    ) -> list[Finding]:
        diagnoses = [each for each in diagnoses if not _reorders_a_graft(alignment, each)]
        diagnoses = [*layer_shape.misfits(alignment), *diagnoses, *wiring.untied(alignment)]
        diagnoses += unexamined.activations(alignment) if diagnoses else ()
        diagnoses = [inference.with_hint(alignment, each) for each in diagnoses]
        if alignment.pass_name != "losses" and alignment.port.graph.outputs and not comparison.options.partial:
            diagnoses += layers.missing_outputs(alignment, comparison.input_axes)
        if alignment.pass_name == "eval":
            diagnoses = [layers.with_idle_module(each, alignment, comparison.port.weights) for each in diagnoses]
            if any(each.group == SAMPLING for each in diagnoses) and _samples_alike_in_training(comparison):
                diagnoses = [_as_a_mode(each) if each.group == SAMPLING else each for each in diagnoses]
        located = folding.unseen(alignment, diagnoses, self._told, comparison.fails(comparison.findings))
        self._told += located
        return folding.findings(located, check, _transplants(comparison, alignment.pass_name))

    @_or_plainly
    def of_term(self, comparison: Comparison, finding: Finding, name: str, term: Node) -> Finding:
        transplants = _transplants(comparison, "losses")
        return loss_missing.with_edits(comparison, transplants, finding, name, term) if transplants else finding

    @_or_plainly
    def of_terms(self, aligned: AlignedPass, findings: list[Finding]) -> list[Finding]:
        if (swap := as_one_swap(aligned, findings)) is None:
            return findings
        is_told = any(each.diagnosis.group == wiring.SWAPPED_OUTPUTS for each in self._told)
        return [swap] * (not is_told) + [each for each in findings if not each.cause.startswith("loss-")]

    @_or_plainly
    def of_stored_state(self, aligned: AlignedPass, names: Sequence[str]) -> Mapping[Finding, Sequence[str]]:
        alignment = aligned.alignment
        found = list(norm_momentum.differences(aligned.sweep, names))
        findings = folding.findings([Located(diagnosis, alignment) for _, diagnosis in found], "forward")
        layers = {name: alignment.port.node_name(diagnosis.blamed[0]) for name, diagnosis in found}
        return {finding: [name for name in layers if layers[name] in finding.port] for finding in findings}

    @_or_plainly
    def of_gradients(self, backward: Backward, mismatches: list[GradientMismatch], tolerance: float) -> list[Finding]:
        diagnoses = gradient.explain(backward, mismatches, tolerance)
        return folding.findings([Located(each, backward.sweep.alignment) for each in diagnoses], "gradients")

    @_or_plainly
    def notes(self, aligned: AlignedPass) -> list[Finding]:
        return list(notes.notes(aligned.alignment, aligned.cancelled))


def _reorders_a_graft(alignment: Alignment, diagnosis: Diagnosis) -> bool:
    """A graft's layout is a guess inside a norm that merges axes. The user wrote none of that norm's reshapes."""
    if (
        diagnosis.cause != "layout"
        or diagnosis.confirmed
        or not any(each.graft for each in alignment.diagnoses if each.cause != "layout")
    ):
        return False
    norms = {node.origin.number for node in alignment.port.graph.live if node.kind == "norm"}
    return all(node.origin.number in norms for node in diagnosis.blamed)


def _transplants(comparison: Comparison, name: PassName) -> Transplants | None:
    """None where there is no source to edit."""
    aligned, source = comparison.passes.aligned.get(name), comparison.project.port
    return Transplants(comparison.port, aligned.sweep) if aligned and not source.saved and source.live is None else None


def _samples_alike_in_training(comparison: Comparison) -> bool:
    try:
        has_training = "train" in comparison.reference.passes
        return has_training and all(
            each.group != SAMPLING for each in comparison.passes.align("train").alignment.diagnoses
        )
    except UserError:
        return False


def _as_a_mode(diagnosis: Diagnosis) -> Diagnosis:
    """Noise that one side lacks in evaluation mode, when both have it in training."""
    problem = f"Only the {'port' if diagnosis.extra else 'reference'} adds noise in evaluation mode, at {{layers}}."
    fix = "Add the noise only if self.training." if diagnosis.extra else "Add the noise whatever self.training is."
    at = ways.call_of(diagnosis.blamed[-1]) if diagnosis.extra else None
    own = {"in training": [Replace(at, "$it if self.training else 0")]} if at else {}
    return replace(diagnosis, cause="mode", problem=problem, fix=fix, extra="", missing="", ways=own)
