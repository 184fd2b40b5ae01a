"""The user's own loss and backward pass against the real framework's, less the terms that only one side has."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.forward import end_to_end
from portproof.checks.losses.weight_hooks import hook_lines, without_hooks
from portproof.checks.passes import AlignedPass
from portproof.checks.references import TorchReference, gradient_values, tensors
from portproof.diagnose import folding
from portproof.errors import UserError
from portproof.ir.reference import Observation
from portproof.ir.replay import ReplayError
from portproof.mapping.alignment import Goal
from portproof.mapping.effects import free_run
from portproof.mapping.matching import magnitude, relative_error
from portproof.mapping.terms import Addend, Terms, summed
from portproof.report.finding import Finding, Outcome
from portproof.report.text import some_of
from portproof_shared.probes import sample_cells

# End to end, one flipped ReLU moves a deep network's gradients by per cents, so only a gross difference counts there.
GROSS = 0.25
_NOT_THE_MODEL = ("init", "preprocessing")

Penalties = Sequence[Mapping[str, Any]]  # L2 terms of one side only: the "side", and the "coefficients" by weight


def check(comparison: Comparison, aligned: AlignedPass, outcome: Outcome) -> None:
    """Adds to `outcome`. An L2 term on one side doesn't stop it, since a weight decay may yet stand for that."""
    alignment, known = aligned.alignment, [*comparison.findings, *outcome.findings]
    errors = [each for each in known if each.severity == "error" and each.check not in _NOT_THE_MODEL]
    penalties = [each.evidence["l2"] for each in errors if "l2" in each.evidence]
    errors = [each for each in errors if "l2" not in each.evidence]
    if comparison.fails(errors) or alignment.excused or "losses" in outcome.incomplete:
        return
    observed = comparison.reference.observed("losses", "probe")
    if observed is None or any(link.reference.leaf.name not in observed.draws for link in alignment.draws.links):
        _left_out(comparison, aligned, outcome, "the reference's result can't be repeated")
        return
    try:
        if alignment.diagnoses or any(each.cause == "loss-missing" for each in known):  # else `judge` has done it
            differing = list(_other_total(comparison, aligned, observed))
            outcome.findings += differing
            if differing:
                return
    except (UserError, ReplayError) as problem:
        outcome.incomplete["losses"] = f"The total could not be compared end to end: {problem}"
    if alignment.diagnoses or any(each.check != "forward" for each in errors):
        _left_out(comparison, aligned, outcome, "an accepted finding's fix can't be applied to it")
    elif "gradients" in comparison.options.checks and not comparison.reference.gradient_failure:
        try:
            _other_gradients(comparison, aligned, observed, penalties, outcome)
        except UserError as problem:
            outcome.incomplete["gradients"] = str(problem)


def _left_out(comparison: Comparison, aligned: AlignedPass, outcome: Outcome, why: str) -> None:
    if "gradients" not in comparison.options.checks:
        return
    said = f"The real backward pass, with its hooks, was not compared: {why}."
    if aligned.alignment.reference.graph.leaves("opaque"):
        outcome.incomplete.setdefault("gradients", f"{said} Nor can portproof differentiate the whole reference.")
    else:
        outcome.remarks.append(said)


@dataclass(frozen=True)
class _Total(Goal):
    """Each side's total, with what only the other side has."""

    port_lacks: float = 0.0
    reference_lacks: float = 0.0

    def error(self, port: torch.Tensor, reference: torch.Tensor) -> float:
        return relative_error(port.sum() + self.port_lacks, reference.sum() + self.reference_lacks)


def _other_total(comparison: Comparison, aligned: AlignedPass, observed: Observation) -> Iterator[Finding]:
    terms, alignment = aligned.goals, copy.copy(aligned.alignment)
    assert isinstance(terms, Terms)
    ends = [Addend(goal.end, 1.0, goal.end) for goal in alignment.goals if not goal.name]
    if not ends:
        return
    on = end_to_end.observed_probe(comparison, aligned, "probe", observed)
    replay = free_run(alignment, on, with_fixes=True)
    # With fixes in force, the replay of the paired terms stands in for the port.
    only_port = [] if alignment.diagnoses else terms.only_port
    alignment.goals = [
        _Total(
            "total",
            summed(ends),
            alignment.reference.graph.outputs["total"],
            port_lacks=sum(part.factor * float(on.value(part.node)) for part in terms.only_reference),
            reference_lacks=sum(part.factor * float(replay.value(part.node)) for part in only_port),
        )
    ]
    del on, replay
    agreement = end_to_end.port_agreement(comparison, replace(aligned, alignment=alignment), "probe")
    if agreement is not None and not agreement.holds:
        yield Finding(
            "unexplained",
            "error",
            "losses",
            f"Apart from the differences already named, the real port's total is off by {agreement.error:.1e} "
            f"(limit {agreement.tolerance:.1e}).",
            "Look in losses() for what a recording can't see, such as arithmetic in NumPy or a cached weight.",
            confirmed=True,
            where=(comparison.port.functions.place("losses"),),
        )


def _other_gradients(
    comparison: Comparison, aligned: AlignedPass, observed: Observation, penalties: Penalties, outcome: Outcome
) -> None:
    errors = _gradient_errors(comparison, aligned, observed, penalties)
    if not errors:
        return
    port, reference = comparison.port, comparison.reference
    programs = [port, reference.program] if isinstance(reference, TorchReference) else [port]
    with without_hooks(weight for program in programs for weight in program.model.parameters()) as had_hooks:
        plain = reference.observed("losses", "probe") if had_hooks else None
        rest = _gradient_errors(comparison, aligned, plain, penalties) if plain else errors
    fix = "Look for a hook (register_hook, register_full_backward_hook), or a weight read with .item() or .numpy()."
    if not rest:
        # Such a hook may stand for what the reference's optimizer does. If so, `updates` withdraws the finding.
        fix = "Remove the hook on the weights, or give both sides an optimizer if it stands for clipping."
        if "updates" not in comparison.options.checks:
            reason = "A hook on the weights changes their gradients. Add `updates` to --checks, which compares that."
            outcome.incomplete["gradients"] = reason
            return
    wrong = rest or errors
    names = [link.port.leaf.name for name in wrong for link in comparison.mapping.of_reference(name)[:1]]
    outcome.findings.append(
        Finding(
            "gradient",
            "error",
            "gradients",
            f"The real backward pass gives other gradients than the reference's for {some_of(names, 2)}.",
            fix,
            confirmed=True,
            port=tuple(names),
            reference=tuple(wrong),
            where=folding.interleaved([hook_lines(port.tensor(names[-1])), port.constructed(names[-1])]),
            error=max(wrong.values()) if all(map(math.isfinite, wrong.values())) else None,
            evidence={} if rest else {"weight_hooks": True},
        )
    )


def _gradient_errors(
    comparison: Comparison, aligned: AlignedPass, observed: Observation, penalties: Penalties
) -> dict[str, float]:
    """By the reference's weight, those that are gross."""
    expected = tensors(observed.gradients)

    def squares(side: str) -> list[tuple[str, float]]:
        return [item for each in penalties if each["side"] == side for item in each["coefficients"].items()]

    for name, coefficient in squares("reference"):
        if name in expected:
            weight = comparison.passes.recordings.weight(name).reshape(-1)
            expected[name] = expected[name] - 2 * coefficient * weight[sample_cells(len(weight))]

    def run(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with end_to_end.real_port(comparison, aligned, weights, observed) as terms:
            total = terms["total"]
            for name, coefficient in squares("port"):
                total = total - coefficient * comparison.port.tensor(name).square().sum()
            return _sampled(comparison, gradient_values(comparison.port, total), expected)

    ours = run(comparison.weights("probe"))
    floor = 1e-3 * max(filter(math.isfinite, map(magnitude, expected.values())), default=0.0) + 1e-30

    def gaps(values: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]) -> dict[str, float]:
        return {name: magnitude(values[name] - wanted[name]) / (magnitude(wanted[name]) + floor) for name in ours}

    errors = {
        name: math.inf if math.isnan(error) else error
        for name, error in gaps(ours, expected).items()
        if bool(expected[name].isfinite().all())
    }
    if not any(error > GROSS for error in errors.values()):
        return {}
    again = run({name: end_to_end.nudged(name, value) for name, value in comparison.weights("probe").items()})
    limit = max(GROSS, end_to_end.NOISE_FACTOR * max(filter(math.isfinite, gaps(again, ours).values()), default=0.0))
    return {name: error for name, error in errors.items() if error > limit}


def _sampled(
    comparison: Comparison, ours: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The port's gradients at the cells of the reference's weights that the trace holds."""
    found, weights = {}, comparison.port.weights
    for name in expected:
        links = [link for link in comparison.mapping.of_reference(name) if link.role == "same"]
        if links and all(weights[link.port.leaf.name].trainable for link in links):
            flat = torch.zeros(links[0].reference.leaf.size)
            for link in (link for link in links if link.port.leaf.name in ours):
                link.reference.write(flat, link.port.read(ours[link.port.leaf.name].cpu().float()))
            found[name] = flat[sample_cells(len(flat))]
    return found
