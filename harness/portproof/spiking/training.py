"""What stands in for the checks of training when the port runs in time steps."""

from __future__ import annotations

from portproof.checks.comparison import Comparison
from portproof.report.finding import Outcome


def check(comparison: Comparison) -> Outcome:
    reason = (
        "With [time], only inference is compared: a surrogate gradient is not meant to equal the reference's. "
        "`portproof audit` checks a spiking network's training script."
    )
    reasons = dict.fromkeys(("losses", "gradients", "updates"), reason)
    is_asked_for = comparison.port.functions.has("losses") or comparison.reference.losses_source == "function"
    return Outcome(incomplete=reasons) if is_asked_for else Outcome(skipped=reasons)
