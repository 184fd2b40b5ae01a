"""Once a finding on the model's input is withdrawn, the comparisons that it had stopped are made after all."""

from __future__ import annotations

import copy
from dataclasses import replace

import numpy as np

from portproof.checks.comparison import Comparison
from portproof.checks.judging import judge
from portproof.checks.losses import unrecorded
from portproof.checks.preprocessing.with_model import Fed, Transform
from portproof.mapping.alignment import Diagnosis
from portproof.report.finding import Outcome


def resume(comparison: Comparison, transform: Transform, cause: str, outcome: Outcome) -> None:
    """Judge every pass again, with the real port given what its model needs. `cause` is the withdrawn finding's."""
    if comparison.settings.time is not None:
        outcome.remarks.append("With [time], a port that takes other inputs is not compared end to end.")
        return
    # The finding may have had other mistakes of its kind folded into it. They must come out by themselves.
    comparison.located[:] = [each for each in comparison.located if each.diagnosis.cause != cause]
    comparison.findings[:] = [
        each for each in comparison.findings if each.cause != cause or each.check not in ("forward", "losses")
    ]
    fed = Fed(comparison, transform)
    for name, whole in comparison.passes.aligned.items():
        alignment = copy.copy(whole.alignment)
        alignment.diagnoses = [each for each in alignment.diagnoses if not _is_mended_by(each, transform)]
        aligned = replace(whole, alignment=alignment)
        if name == "losses":
            is_whole = not any(each.cause == "loss-missing" for each in comparison.findings)
            judge(fed, aligned, "losses", outcome, is_whole)
            unrecorded.check(fed, aligned, outcome)
        else:
            judge(fed, aligned, "forward", outcome)


def _is_mended_by(diagnosis: Diagnosis, transform: Transform) -> bool:
    own = diagnosis.evidence.get("input_transform")
    if own is None or (own["input"], own["order"]) != (transform["input"], transform["order"]):
        return False
    return all(np.allclose(own[key], transform[key], rtol=1e-4, atol=1e-4) for key in ("scale", "offset"))
