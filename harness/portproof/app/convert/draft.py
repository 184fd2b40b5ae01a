"""`portproof convert`: the reference through ONNX into a port folder, which is kept only once it is verified."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from portproof.app.session import verify
from portproof.atomic import replacing
from portproof.frontends.reference import tensors
from portproof.ledger.ledger import Ledger
from portproof.observe.record.program import Program
from portproof.onnx import reference, runtime
from portproof.onnx.folder import FOR_INFERENCE, refuse_others, write_draft
from portproof.onnx.frozen import FrozenSample
from portproof.onnx.importer import transcribe
from portproof.onnx.origin import Original, original_of
from portproof.onnx.steps import SUBJECTS, WrongConversion, WrongNode
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.project.settings import Settings
from portproof.report.assemble import assemble
from portproof.report.finding import Outcome
from portproof.report.report import Report
from portproof_shared.surroundings import Surroundings


class _NotVerified(Exception):
    def __init__(self, report: Report) -> None:
        self.report = report


def convert(project: Project, folder: Path, options: Options) -> Report:
    """The folder exists afterwards only if the report passes."""
    ledger = Ledger()
    try:
        return write_verified(original_of(project, options), folder, options, ledger)
    except WrongConversion as wrong:
        owed = ledger.owe("forward", SUBJECTS[wrong.nodes[0].step])
        owed.hold(max(node.error for node in wrong.nodes), runtime.TOLERANCE)
        outcome = Outcome([node.finding().explaining(owed) for node in wrong.nodes])
        options = Options(checks=("forward",), left_out="No draft was written.")
        return assemble(folder.name, None, ledger, [outcome], Settings(), options)
    except _NotVerified as failure:
        return failure.report


def write_verified(original: Original, folder: Path, options: Options, ledger: Ledger) -> Report:
    """`ledger` gets an entry for each step of the conversion."""
    options.progress("Importing into PyTorch")
    if original.export:
        ledger.owe("forward", SUBJECTS["export"]).hold(*original.export)
    model, inputs = original.model, reference.model_inputs(original.model, original.samples[0].inputs)
    listing = transcribe(model, inputs)
    ledger.owe("forward", SUBJECTS["import"]).hold(listing.error, runtime.TOLERANCE)
    with replacing(folder) as draft:
        write_draft(draft, model, listing, original.specs)
        project = Project.from_folder(draft)
        error = _error_of_draft(project, original.samples if listing.open_batch else original.samples[:2])
        if not ledger.owe("forward", SUBJECTS["neither"]).hold(error, runtime.Runtime(model).tolerance(inputs)):
            raise WrongConversion([WrongNode("neither", "", "the outputs", error)])
        report = verify(project, replace(options, trace=None))
        if report.verdict != "pass":
            raise _NotVerified(report)
        shutil.rmtree(draft / "__pycache__", ignore_errors=True)
        refuse_others(folder, (file.name for file in draft.iterdir()))
    said = f"The draft, loaded from its files, agrees with {original.framework} within {error:.1e}."
    entries = (*(each.entry for each in ledger), *report.ledger)
    return replace(report, ledger=entries, remarks=(said, FOR_INFERENCE, *report.remarks), folder=folder.resolve())


def _error_of_draft(project: Project, samples: list[FrozenSample]) -> float:
    try:
        port = Program(project.port.load())
        with torch.no_grad():
            found = [{path: y.numpy() for path, y in port.forward(tensors(each.inputs)).items()} for each in samples]
    finally:
        Surroundings.vacate()
    return float(np.max([runtime.largest_error(y, each.outputs) for y, each in zip(found, samples, strict=True)]))
