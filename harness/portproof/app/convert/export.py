"""`portproof export`: the reference's real weights as the port's state_dict, proved before the file is kept."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from portproof.app.session import imported, started
from portproof.errors import UserError
from portproof.frontends.trace import lock
from portproof.report.finding import MODEL_CHECKS

if TYPE_CHECKING:
    from portproof.app.convert.target import Destination
    from portproof.project.options import Options
    from portproof.project.project import Project
    from portproof.report.report import Report


def export(project: Project, target: Destination, options: Options) -> Report:
    """The files are written if the report passes, or if the target is forced."""
    if options.trace is not None and options.trace.name == lock.NAME:
        raise UserError("A lock need not hold the reference's weights. Export from the reference, or from a trace.")
    project = project.trusting_model_code() if options.trust_model_code else project
    # `require` is for the gate.
    project = replace(project, settings=project.settings.model_copy(update={"require": ()}))
    options = replace(options, checks=MODEL_CHECKS, left_out="Only the model's checks decide whether its weights fit.")
    if wanted := "averages" if target.averaged else "optimizer" if target.optimizer else "":
        if options.trace is not None or project.reference.framework == "torch":
            raise UserError("--averaged and --optimizer read the TensorFlow reference itself, and take no --trace.")
        options = replace(options, export=wanted)
    # The losses are recorded too, for the weights that only they use.
    with started(project, replace(options, checks=(*MODEL_CHECKS, "losses"))) as pending:
        from portproof.app import pipeline
        from portproof.app.convert.state import write_proved

        comparison = pipeline.prepare(*imported(project, options), pending)
        return write_proved(comparison, pipeline.report_on(comparison), target)
