"""A declared equivalence for scripts: outputs may differ at padding that the loss leaves out.

Keras holds a recurrent layer still over padding, and most ports let theirs run on. A script has no outputs but those
that portproof chose for it, so this is no fault if the real losses and gradients agree.
"""

from __future__ import annotations

from dataclasses import replace

from portproof.checks.comparison import Comparison
from portproof.checks.judging import Judge
from portproof.report.finding import MODEL_CHECKS, Outcome


def allow_if_ignored(comparison: Comparison, outcome: Outcome) -> None:
    ledger, found = comparison.ledger, (*comparison.findings, *outcome.findings)
    errors = [each for each in found if each.severity == "error"]
    if not comparison.project.port.words or {each.cause for each in errors} != {"mask"}:
        return
    real = [each for each in ledger.of("losses", "gradients") if " alone, " not in each.key[1]]
    if not ledger.of("gradients") or not all(each.agrees for each in real):
        return
    differing, known = comparison.differing(*MODEL_CHECKS, "losses", "gradients"), {each.key for each in ledger}
    # It must hide nothing else, just as an accepted finding.
    for name, aligned in comparison.passes.aligned.items():
        if name != "losses":
            Judge(comparison, aligned, "forward").apart_from_accepted()
    joint = [each for each in ledger if each.key not in known]
    if not joint or not all(each.agrees for each in joint):
        ledger.forget(each.key for each in joint)
        return
    joint[0].stands_for(differing)
    message = "The outputs differ at padded positions. The loss leaves those out, so both sides learn the same."
    note = replace(errors[0], severity="note", cause="reparametrised", message=message, fix="", explains=())
    outcome.findings.append(replace(note, candidates=(), error=None, confirmed=False))
