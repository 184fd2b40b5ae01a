"""The `preprocessing` check: both sides' `preprocess` on the user's samples and on probe images."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from portproof.checks.preprocessing import lines, with_model
from portproof.checks.preprocessing.colour import channel_sources
from portproof.checks.preprocessing.diagnosis import PipelineDiagnosis, Surveys, diagnose, surveyed
from portproof.checks.preprocessing.difference import PipelineDifference, by, listed
from portproof.checks.preprocessing.thumbnails import sample_view
from portproof.errors import UserError
from portproof.ledger.ledger import Ledger, Obligation
from portproof.observe import preprocess
from portproof.project.functions import Functions
from portproof.report.finding import Finding, Outcome
from portproof.report.text import counted
from portproof_shared.ownership import short_name
from portproof_shared.pictures import ODD_FILES, pattern, probe_name
from portproof_shared.survey import Plan, Run, Survey, Unusable, in_mode

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

CHECK = "preprocessing"
COLOUR_CAUSES = {"channel-order", "value-range"}
PICTURED_SAMPLES = 6


_RESULTS = "what preprocess() gives"
_IN_TRAINING = "what preprocess() gives in training"


def declare(comparison: Comparison) -> None:
    ledger, theirs = comparison.ledger, comparison.reference.preprocess_modes()
    ours = comparison.port.functions.has("preprocess")
    if theirs and ours:
        ledger.owe(CHECK, _RESULTS)
        _declare_training(comparison)
    elif theirs or ours:
        has, lacks = ("reference", "port") if theirs else ("port", "reference")
        ledger.leave(CHECK, f"The {has} defines preprocess() but the {lacks} does not. Add it there.")
    else:
        ledger.skip(CHECK, "", "Neither side defines preprocess().")


def _declare_training(comparison: Comparison) -> None:
    ours, theirs = (
        comparison.port.functions.takes("preprocess", "training"),
        True in comparison.reference.preprocess_modes(),
    )
    if (ours or theirs) and comparison.settings.port.inference:
        comparison.ledger.skip(CHECK, "in training", "The port is for inference only.")
    elif ours and theirs:
        comparison.ledger.owe(CHECK, _IN_TRAINING)
    elif ours or theirs:
        lacks = "The reference's preprocess(), as recorded," if ours else "The port's preprocess()"
        comparison.ledger.skip(CHECK, "in training", f"{lacks} takes no `training`. Add that parameter.")


def _is_owed(comparison: Comparison) -> bool:
    return any(each.is_open for each in comparison.ledger.of(CHECK))


def prepare(comparison: Comparison) -> None:
    """Before the models are judged: if both they and the preprocessing differ in colour, they count together."""
    if _is_owed(comparison) and (transform := with_model.model_transform(comparison)):
        with contextlib.suppress(UserError):  # `check` meets it again
            if diagnose(_surveyed(comparison)[0]).has_error(*COLOUR_CAUSES):
                with_model.feed(comparison, transform)


def _surveyed(comparison: Comparison, training: bool = False) -> tuple[Surveys, list[PipelineDifference]]:
    first_input, (samples, plan, reference) = comparison.reference.input_names[0], comparison.reference.survey(training)
    axes = tuple(axis - 1 for axis in comparison.input_axes.get(first_input) or () if axis)
    run, layout = _port_run(in_mode(comparison.port.functions, training), reference, plan, axes)
    return surveyed(run, reference, plan, samples, comparison.settings.tolerance.get(CHECK, 0.0)), layout


def check(comparison: Comparison) -> Outcome:
    outcome, ledger, folder = Outcome(), comparison.ledger, str(comparison.project.folder)
    if not _is_owed(comparison):
        return outcome
    functions, owed = in_mode(comparison.port.functions, False), ledger.owe(CHECK, _RESULTS)
    surveys, layout = _surveyed(comparison)
    _coverage(surveys, ledger, owed, folder)
    if (left := len(comparison.project.sample_files()) - len(surveys.samples)) > 0:
        ledger.skip(CHECK, f"{left} more of the samples", f"Only {len(surveys.samples)} are compared.")
    surveys, diagnosis, transform = _diagnose_with_model(comparison, surveys, outcome)
    diagnosis.add(layout)
    outcome.remarks += diagnosis.remarks
    outcome.observed(owed, _findings(diagnosis.differences, surveys, functions))
    for index, name in enumerate(filter(surveys.shared, surveys.samples)):
        arrays = surveys.port.outputs[name], surveys.reference.outputs[name]
        drawn = comparison.options.pictures and index < PICTURED_SAMPLES
        outcome.samples.append(sample_view(os.path.basename(name), *arrays, drawn))
    if any(each.key == (CHECK, _IN_TRAINING) for each in ledger):
        _check_training(comparison, transform, outcome)
    return outcome


def _check_training(comparison: Comparison, transform: with_model.Transform | None, outcome: Outcome) -> None:
    """A mistake that evaluation has shown already is not reported again."""
    ledger, owed = comparison.ledger, comparison.ledger.owe(CHECK, _IN_TRAINING)
    surveys, layout = _surveyed(comparison, training=True)
    _coverage(surveys, ledger, owed, str(comparison.project.folder))
    if transform is not None:
        surveys = replace(surveys, reference=with_model.transformed(surveys.reference, transform))
    diagnosis = diagnose(surveys)
    diagnosis.add(layout)
    known = {(each.cause, each.severity) for each in outcome.findings}
    own = [each for each in diagnosis.differences if (each.cause, each.severity) not in known]
    if diagnosis.differences and not own:
        owed.compare(len(diagnosis.differences), 0)
        owed.follows.add((CHECK, _RESULTS))
        return
    findings = _findings(own, surveys, in_mode(comparison.port.functions, True))
    outcome.observed(owed, [replace(each, message=f"With training=True: {each.message}") for each in findings])


def _port_run(
    functions: Functions, reference: Survey, plan: Plan, axes: tuple[int, ...]
) -> tuple[Run, list[PipelineDifference]]:
    """The port's function in the reference's layout, and whether it puts the channels where its model wants them."""
    expected = reference.outputs.get(probe_name("texture", plan.sizes[0])) if plan.sizes else None
    if expected is None:
        return preprocess.in_reference_layout(functions, axes), []
    with contextlib.suppress(Unusable), preprocess.as_file(pattern("texture", plan.sizes[0], plan.grey)) as path:
        shape = preprocess.run(functions, path).shape
        wanted = axes if len(axes) == expected.ndim else tuple(range(expected.ndim))
        layouts = preprocess.channel_layouts(shape, expected.shape)
        if layouts and wanted not in layouts:
            taken = by(expected.shape[axis] for axis in wanted)
            order = tuple(layouts[0].index(axis) for axis in wanted)
            message = f"The port's preprocess() gives {by(shape)}, but its model takes {taken}."
            difference = PipelineDifference("layout", message, f"End with permute{order}.", confirmed=True)
            return preprocess.in_reference_layout(functions, layouts[0]), [difference]
    return preprocess.in_reference_layout(functions, axes), []


def _coverage(surveys: Surveys, ledger: Ledger, owed: Obligation, folder: str) -> None:
    """What could not be compared: a sample is the user's to mend, while a probe may just not suit their code."""
    failures = {**surveys.port.failures, **surveys.reference.failures}
    refused = [name for name in failures if name not in ODD_FILES]
    if unread := [name for name in surveys.samples if name in failures]:
        others = f" (nor {len(unread) - 1} more)" if len(unread) > 1 else ""
        owed.leave(
            f"The sample {short_name(unread[0], folder)} could not be preprocessed{others}. {failures[unread[0]]}"
        )
    elif refused and not surveys.samples:
        reason = "List files for preprocess() under `samples` in port.toml: it does not take portproof's PNG probes. "
        owed.leave(reason + failures[refused[0]])
    elif only_port := [name for name in refused if name not in surveys.reference.failures]:
        ledger.skip(
            CHECK, counted(len(only_port), "probe image"), f"Only the port raises there. {failures[only_port[0]]}"
        )
    elif refused:
        ledger.skip(CHECK, counted(len(refused), "probe image"), "The reference's preprocess() does not take them.")


def _diagnose_with_model(
    comparison: Comparison, surveys: Surveys, outcome: Outcome
) -> tuple[Surveys, PipelineDiagnosis, with_model.Transform | None]:
    """Judge the colours against what the port's model needs, if that is not what the reference's takes."""
    transform = comparison.input_transform
    if transform is None:
        diagnosis = diagnose(surveys)
        order = channel_sources(*surveys.maps[::-1]) if diagnosis.has_error(*COLOUR_CAUSES) and surveys.maps else None
        if not order or (folded := with_model.folded_order(comparison, order)) is None:
            return surveys, diagnosis, None
        replaced, transform = folded
        comparison.ledger.owe(CHECK, _RESULTS).stands_for(key for each in replaced for key in each.explains)
    surveys = replace(surveys, reference=with_model.transformed(surveys.reference, transform))
    diagnosis = diagnose(surveys)
    if not diagnosis.has_error(*COLOUR_CAUSES):
        outcome.findings.append(_cancelling_note(comparison.port.functions, transform))
    return surveys, diagnosis, transform


def _cancelling_note(functions: Functions, transform: with_model.Transform) -> Finding:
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
        where=(functions.place("preprocess"),),
    )


def _findings(differences: list[PipelineDifference], surveys: Surveys, functions: Functions) -> list[Finding]:
    steps: list[lines.ArrayStep] = []
    if differences:
        with contextlib.suppress(Unusable):
            steps = _watch(surveys, functions)
    definition = functions.place("preprocess")
    return [lines.as_finding(difference, CHECK, steps, definition) for difference in differences]


def _watch(surveys: Surveys, functions: Functions) -> list[lines.ArrayStep]:
    def run(path: str) -> np.ndarray:
        return preprocess.run(functions, path)

    if surveys.plan.sizes:
        pixels = lines.locator(surveys.plan.sizes[-2], surveys.plan.grey)  # not square, so that every step shows
        with contextlib.suppress(Unusable), preprocess.as_file(pixels) as path:
            return lines.watch(run, path, pixels)
    return lines.watch(run, surveys.samples[0], None) if surveys.samples else []
