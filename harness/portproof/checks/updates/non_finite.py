"""First steps that stop being finite."""

from __future__ import annotations

from portproof.checks.updates.sides import Sides
from portproof.observe.events.non_finite import NonFiniteMode
from portproof.report.finding import Finding
from portproof_shared.trainer import StepTrial


def non_finite(sides: Sides) -> Finding:
    """For a port whose first steps stop being finite, while the reference's don't."""
    port, mode = sides.port, NonFiniteMode()
    port.restart()
    for step in range(sides.comparison.settings.train.steps * port.length):
        with mode:
            port.call(step, StepTrial())
        if source := mode.source(port.program.model.parameters()):
            what = f"the gradient of {source.operation}" if source.backward else source.operation or "the data"
            gives = "NaN" if source.is_nan else "an infinity"
            message = f"In training step {step + 1}, {what} gives {gives}. The reference stays finite."
            fix = f"Keep the input of {source.operation or 'the model'} in its safe range: clamp it, or add an epsilon."
            return sides.finding("non-finite", (), message, fix, where=source.places)
    message = "The port's first steps stop being finite; the reference's don't."
    return sides.finding("non-finite", (), message, "", confirmed=False, where=sides.step_lines())
