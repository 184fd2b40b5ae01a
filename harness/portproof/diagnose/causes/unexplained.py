"""unexplained: no cause fits, so both sides' code is shown."""

from __future__ import annotations

from portproof.diagnose.grafting import Difference
from portproof.mapping import spread
from portproof.mapping.diagnosis import Diagnosis


def explain(difference: Difference) -> Diagnosis:
    ours, theirs, values = difference.ours, difference.theirs, difference.values()
    where = f"the error sits {spread.in_words(*values)}" if values else "the shapes differ"
    problem = f"The result differs from the reference's in {{layers}}, and no known cause fits; {where}."
    return Diagnosis("unexplained", problem, "", ours.as_code, theirs.as_code, ours.unlike(theirs), line="call")
