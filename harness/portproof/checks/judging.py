"""What one aligned pass amounts to: its findings, once the twin and the real port have borne them out."""

from __future__ import annotations

from portproof.checks.comparison import Comparison
from portproof.checks.forward import architecture, end_to_end
from portproof.checks.passes import AlignedPass
from portproof.diagnose import folding
from portproof.diagnose.folding import Located
from portproof.ir.reference import WeightSet
from portproof.mapping.alignment import Diagnosis
from portproof.report.finding import Finding, Outcome
from portproof.report.text import some_of

_MODES = {"eval": "evaluation mode", "train": "training mode", "resized": "a second input size", "losses": "the loss"}


def judge(comparison: Comparison, aligned: AlignedPass, check: str, outcome: Outcome, whole: bool = True) -> None:
    """Add what this pass shows that no earlier one did. `whole` is false if the two ends are known to differ."""
    alignment = aligned.alignment
    name, mode = alignment.pass_name, _MODES[alignment.pass_name]
    known = [*comparison.findings, *outcome.findings]
    findings, located = _findings(comparison, aligned, check, known)
    if alignment.diagnoses and (twin := end_to_end.twin_agreement(comparison, aligned)) and not twin.holds:
        outcome.incomplete[check] = (
            f"portproof's copy of the reference's graph is off by {twin.error:.1e} in {mode}, so its layers can't be "
            "judged. This is a gap in portproof, not a fault of the port; please report it."
        )
        return
    can_pass = (
        whole
        and not alignment.excused
        and not comparison.fails(
            [each for each in (*known, *findings) if each.check in (check, "architecture", "forward")]
        )
    )
    sets: list[WeightSet] = ["probe", "built"] if can_pass and not (name == "losses" and alignment.diagnoses) else []
    for which in sets:
        agreement = end_to_end.port_agreement(comparison, aligned, which)
        if agreement is None and which == "probe":
            outcome.remarks.append(
                f"The real port was not compared end to end in {mode}: the reference's result can't be repeated."
            )
        if agreement is not None and not agreement.holds:
            count = len(alignment.diagnoses)
            if aligned.is_replayable and (observed := comparison.reference.observed(name, which)):
                comparison.passes.sweep_again(aligned, end_to_end.observed_probe(comparison, aligned, which, observed))
            findings, located = _findings(comparison, aligned, check, known)
            findings += [_disagreement(comparison, agreement, mode, which, check)] * (len(alignment.diagnoses) == count)
            break
    if sets and alignment.diagnoses and not comparison.fails(findings):
        outcome.remarks.append("The end-to-end comparison ran with the fixes of the accepted findings applied.")
    comparison.located += located
    outcome.findings += findings
    if not aligned.is_replayable:
        outcome.remarks.append(
            "Values leave PyTorch inside the port (.item(), .numpy(), a branch), so it was checked on one probe only."
        )
    if alignment.undecided and findings:
        outcome.incomplete["weights"] = architecture.pairs_to_paste(alignment)
    unexamined = [alignment.port.name(unit) for unit in alignment.port.units if unit.end in alignment.excused]
    if alignment.excused and not comparison.fails([*known, *findings]):
        outcome.incomplete[check] = (
            f"In {mode}, shapes differ from {some_of(unexamined, 1) if unexamined else 'the last layer'} "
            "on, so that part could not be compared."
        )


def _findings(
    comparison: Comparison, aligned: AlignedPass, check: str, known: list[Finding]
) -> tuple[list[Finding], list[Located]]:
    alignment = aligned.alignment
    diagnoses: list[Diagnosis] = [
        *architecture.misfits(alignment),
        *alignment.diagnoses,
        *architecture.untied(alignment),
    ]
    if alignment.pass_name != "losses":
        diagnoses += architecture.missing_outputs(alignment, comparison.input_axes)
    located = folding.unseen(alignment, diagnoses, comparison.located, comparison.fails(known))
    return folding.findings(located, check), located


def _disagreement(
    comparison: Comparison, agreement: end_to_end.Agreement, mode: str, which: WeightSet, check: str
) -> Finding:
    weights = "the reference's own weights" if which == "built" else "probe weights"
    output = f' "{agreement.output}"' if agreement.output else ""
    port = comparison.port
    place = port.functions.place("forward" if port.functions.has("forward") else "build")
    return Finding(
        "unexplained",
        "error",
        check,
        f"Every recorded layer agrees, but the real port's result{output} is off by {agreement.error:.1e} in {mode}, "
        f"with {weights} (limit {agreement.tolerance:.1e}).",
        "Look for what a recording can't see: arithmetic in NumPy, weights copied or cached at construction, "
        "or random numbers from outside PyTorch.",
        confirmed=True,
        where=port.constructed("")[:1] if place.library else (place,),
        error=agreement.error if agreement.error < float("inf") else None,
    )
