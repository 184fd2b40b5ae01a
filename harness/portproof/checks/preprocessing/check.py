"""The `preprocessing` check: both sides' `preprocess` on the user's samples and on probe images."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from portproof.checks.preprocessing import lines, sides, with_model
from portproof.checks.preprocessing.colour import channel_sources
from portproof.checks.preprocessing.diagnosis import Diagnosis, Surveys, diagnose, surveyed
from portproof.checks.preprocessing.difference import Difference, by, listed
from portproof.checks.preprocessing.resumed import resume
from portproof.checks.preprocessing.thumbnails import sample_view
from portproof.checks.references import TorchReference
from portproof.project.functions import Functions
from portproof.report.finding import Finding, Outcome
from portproof_shared.ownership import short_name
from portproof_shared.pictures import ODD_FILES, pattern, probe_name
from portproof_shared.survey import Plan, Run, Survey, Unusable, chosen_samples

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

CHECK = "preprocessing"
COLOUR_CAUSES = {"channel-order", "value-range"}
PICTURED_SAMPLES = 6


def check(comparison: Comparison) -> Outcome:
    functions, side = comparison.port.functions, comparison.reference
    if isinstance(side, TorchReference):
        theirs = side.program.functions.has("preprocess")
    else:
        section = side.trace.section(CHECK) or {"failure": "The trace was recorded without this check."}
        if "failure" in section:
            return Outcome(incomplete={CHECK: section["failure"]})
        theirs = section["defined"]
    if not theirs and not functions.has("preprocess"):
        return Outcome(skipped={CHECK: "Neither side defines preprocess()."})
    if not theirs or not functions.has("preprocess"):
        has, lacks = ("reference", "port") if theirs else ("port", "reference")
        return Outcome(incomplete={CHECK: f"The {has} defines preprocess() but the {lacks} does not. Add it there."})

    first_input = next(iter(comparison.reference.input_names))
    files = [str(path) for path in comparison.project.sample_files()]
    if isinstance(side, TorchReference):
        samples = chosen_samples(files)
        plan, reference = sides.live_survey(side.program.functions, samples, side.batch("eval")[first_input].shape)
    else:
        samples = section["samples"]
        plan, reference = sides.stored_survey(side.trace)
    batch_axes = comparison.input_axes.get(first_input) or ()
    run, layout = _port_run(functions, reference, plan, tuple(axis - 1 for axis in batch_axes if axis))
    surveys = surveyed(run, reference, plan, samples, comparison.settings.tolerance.get(CHECK, 0.0))

    outcome = _coverage(surveys, str(comparison.project.folder))
    if len(files) > len(samples):
        outcome.remarks.append(f"preprocess() was compared on {len(samples)} of the {len(files)} samples.")
    surveys, diagnosis = _diagnose_with_model(comparison, surveys, outcome)
    diagnosis.add(layout)
    outcome.remarks += diagnosis.remarks
    outcome.findings += _findings(diagnosis.differences, surveys, functions)
    for index, name in enumerate(filter(surveys.shared, samples)):
        arrays = surveys.port.outputs[name], surveys.reference.outputs[name]
        drawn = comparison.options.pictures and index < PICTURED_SAMPLES
        outcome.samples.append(sample_view(os.path.basename(name), *arrays, drawn))
    return outcome


def _port_run(
    functions: Functions, reference: Survey, plan: Plan, axes: tuple[int, ...]
) -> tuple[Run, list[Difference]]:
    """The port's function in the reference's layout, and whether it puts the channels where its model wants them."""
    expected = reference.outputs.get(probe_name("texture", plan.sizes[0])) if plan.sizes else None
    if expected is None:
        return sides.in_reference_layout(functions, axes), []
    with contextlib.suppress(Unusable), sides.as_file(pattern("texture", plan.sizes[0], plan.grey)) as path:
        shape = sides.preprocess(functions, path).shape
        wanted = axes if len(axes) == expected.ndim else tuple(range(expected.ndim))
        layouts = sides.channel_layouts(shape, expected.shape)
        if layouts and wanted not in layouts:
            taken = by(expected.shape[axis] for axis in wanted)
            order = tuple(layouts[0].index(axis) for axis in wanted)
            message = f"The port's preprocess() gives {by(shape)}, but its model takes {taken}."
            difference = Difference("layout", message, f"End with permute{order}.", confirmed=True)
            return sides.in_reference_layout(functions, layouts[0]), [difference]
    return sides.in_reference_layout(functions, axes), []


def _coverage(surveys: Surveys, folder: str) -> Outcome:
    """What could not be compared: a sample is the user's to mend, while a probe may just not suit their code."""
    failures = {**surveys.port.failures, **surveys.reference.failures}
    if unread := [name for name in surveys.samples if name in failures]:
        others = f" (nor {len(unread) - 1} more)" if len(unread) > 1 else ""
        reason = f"The sample {short_name(unread[0], folder)} could not be preprocessed{others}. {failures[unread[0]]}"
        return Outcome(incomplete={CHECK: reason})
    refused = [name for name in failures if name not in ODD_FILES]
    if refused and not surveys.samples:
        reason = "List files for preprocess() under `samples` in port.toml: it does not take portproof's PNG probes. "
        return Outcome(incomplete={CHECK: reason + failures[refused[0]]})
    remark = f"preprocess() raised on {len(refused)} of portproof's probe images, which were left out."
    return Outcome(remarks=[remark] if refused else [])


def _diagnose_with_model(comparison: Comparison, surveys: Surveys, outcome: Outcome) -> tuple[Surveys, Diagnosis]:
    """Judge the colours against what the port's model needs, if that is not what the reference's takes."""
    diagnosis = diagnose(surveys)
    if not diagnosis.has_error(*COLOUR_CAUSES):
        return surveys, diagnosis  # if the models differ at their input, nothing here makes up for it
    withdrawal = with_model.model_finding(comparison)
    if withdrawal is None and surveys.maps and (order := channel_sources(*surveys.maps[::-1])):
        withdrawal = with_model.folded_order(comparison, order)
    if withdrawal is None:
        return surveys, diagnosis
    replaced, transform = withdrawal
    surveys = replace(surveys, reference=with_model.transformed(surveys.reference, transform))
    diagnosis = diagnose(surveys)
    comparison.findings[:] = [finding for finding in comparison.findings if finding not in replaced]
    if not diagnosis.has_error(*COLOUR_CAUSES):
        comparison.findings.append(_cancelling_note(comparison.port.functions, transform, replaced))
    if "input" in transform:
        resume(comparison, transform, replaced[0].cause, outcome)
    return surveys, diagnosis


def _cancelling_note(functions: Functions, transform: with_model.Transform, replaced: list[Finding]) -> Finding:
    order = list(transform["order"])
    change = "x" if order == sorted(order) else f"x[..., {order}]"
    if not np.allclose(transform["scale"], 1) or not np.allclose(transform["offset"], 0):
        change += f" * {listed(transform['scale'])} + {listed(transform['offset'])}"
    return Finding(
        "reparametrised",
        "note",
        CHECK,
        f"Where the reference's preprocess() gives x, the port's gives {change}, and its model makes up for that.",
        confirmed=True,
        port=tuple(name for finding in replaced for name in finding.port),
        reference=tuple(name for finding in replaced for name in finding.reference),
        where=(functions.place("preprocess"),),
        evidence={"input_transform": transform} if "input" in transform else {},
    )


def _findings(differences: list[Difference], surveys: Surveys, functions: Functions) -> list[Finding]:
    steps: list[lines.Step] = []
    if differences:
        with contextlib.suppress(Unusable):
            steps = _watch(surveys, functions)
    definition = functions.place("preprocess")
    return [
        Finding(check=CHECK, where=lines.blamed_lines(difference.cause, steps, definition), **vars(difference))
        for difference in differences
    ]


def _watch(surveys: Surveys, functions: Functions) -> list[lines.Step]:
    def run(path: str) -> np.ndarray:
        return sides.preprocess(functions, path)

    if surveys.plan.sizes:
        pixels = lines.locator(surveys.plan.sizes[-2], surveys.plan.grey)  # not square, so that every step shows
        with contextlib.suppress(Unusable), sides.as_file(pixels) as path:
            return lines.watch(run, path, pixels)
    return lines.watch(run, surveys.samples[0], None) if surveys.samples else []
