"""loss-formula: a loss that is computed in another way."""

from __future__ import annotations

from portproof.diagnose.grafting import Difference
from portproof.mapping.diagnosis import Diagnosis


def explain(difference: Difference) -> Diagnosis:
    problem, ours, theirs = "The loss is computed by another formula in {layers}.", difference.ours, difference.theirs
    return Diagnosis("loss-formula", problem, blamed=ours.unlike(theirs), line="call")
