"""`portproof convert`: the reference through ONNX into a port folder, which is kept only once it is verified."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from portproof.app.convert.folder import FOR_INFERENCE, refuse_others, write_draft
from portproof.app.convert.frozen import Frozen, Sample
from portproof.app.session import verify
from portproof.atomic import replacing
from portproof.errors import UserError
from portproof.frontends.trace import process
from portproof.frontends.trace.launch import start
from portproof.ledger.ledger import Ledger
from portproof.observe.record.program import Program
from portproof.onnx import nodes, reference, witness
from portproof.onnx.hops import Departure, WrongConversion
from portproof.onnx.importer import transcribe
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.project.settings import Settings
from portproof.report.assemble import assemble
from portproof.report.finding import Outcome
from portproof.report.report import Report
from portproof.report.text import counted, error_text
from portproof_shared.batches import make_batch
from portproof_shared.surroundings import Surroundings

Origin = tuple[onnx.ModelProto, list[Sample], Sequence[dict[str, Any]], str]  # and the inputs' specs, and who ran it


class _NotVerified(Exception):
    def __init__(self, report: Report) -> None:
        self.report = report


def convert(project: Project, folder: Path, options: Options) -> Report:
    """The folder exists afterwards only if the report passes."""
    try:
        origin = _from_onnx(project, options) if project.reference.onnx else _from_tensorflow(project, options)
        return write_verified(*origin, folder, options)
    except WrongConversion as wrong:
        ledger, outcome = Ledger(), Outcome()
        outcome.observed(
            ledger.owe("forward", "each step of the conversion"), (each.finding() for each in wrong.departures)
        )
        options = Options(checks=("forward",), left_out="No draft was written.")
        return assemble(folder.name, None, ledger, [outcome], Settings(), options)
    except _NotVerified as failure:
        return failure.report


def write_verified(
    model: onnx.ModelProto,
    samples: list[Sample],
    specs: Sequence[dict[str, Any]],
    framework: str,
    folder: Path,
    options: Options,
) -> Report:
    options.progress("Importing into PyTorch")
    inputs = reference.model_inputs(model, samples[0].inputs)
    listing = transcribe(model, inputs)
    samples = samples if listing.open_batch else samples[:2]
    with replacing(folder) as draft:
        write_draft(draft, model, listing, specs)
        project = Project.from_folder(draft)
        error = _error_of_draft(project, samples)
        if error > witness.Witness(model).tolerance(inputs):
            raise WrongConversion([Departure("neither", "", "the outputs", error)])
        report = verify(project, replace(options, trace=None))
        if report.verdict != "pass":
            raise _NotVerified(report)
        shutil.rmtree(draft / "__pycache__", ignore_errors=True)
        refuse_others(folder, (file.name for file in draft.iterdir()))
    remarks = (
        f"The draft, loaded from its files, agrees with {framework} within {error_text(error)} on {len(samples)} "
        f"batches, and with onnxruntime at each of {counted(len(model.graph.node), 'node')}.",
        FOR_INFERENCE,
    )
    return replace(report, remarks=(*remarks, *report.remarks), folder=folder.resolve())


def _error_of_draft(project: Project, samples: list[Sample]) -> float:
    errors = []
    try:
        port = Program(project.port.load())
        for sample in samples:
            batch = {name: torch.tensor(value) for name, value in sample.inputs.items()}
            with torch.no_grad():
                outputs = port.forward({n: x.long() if x.dtype == torch.int32 else x for n, x in batch.items()})
            found = {path: value.numpy() for path, value in outputs.items()}
            errors.append(witness.largest_error(found, sample.outputs))
    finally:
        Surroundings.vacate()
    return float(np.max(errors))


def _from_onnx(project: Project, options: Options) -> Origin:
    project, model = reference.opened(project)
    runtime, paths, samples = witness.Witness(model), nodes.output_paths(model), []
    for index in range(2):
        batch = make_batch(project.input_specs(), options.seed, index)
        inputs = reference.model_inputs(model, batch)
        samples.append(Sample(inputs, {paths[name]: value for name, value in runtime.run(inputs).items()}))
    return model, samples, project.input_specs(), "onnxruntime"


def _from_tensorflow(project: Project, options: Options) -> Origin:
    options.progress("Freezing the reference")
    trace = start(project, options, freeze=True).result()
    options.progress("Exporting to ONNX")
    with tempfile.TemporaryDirectory(prefix="portproof-") as scratch:
        trace_file, model_file, result_file = files = [Path(scratch, name) for name in ("trace", "m.onnx", "result")]
        with trace_file.open("wb") as stream:
            trace.copy_to(stream)
        command = [sys.executable, "-m", "portproof.app.convert.exporter", *map(str, files)]
        try:
            done = subprocess.run(
                command,
                cwd=scratch,
                env=process.environment(sys.executable),
                capture_output=True,
                timeout=options.timeout,
            )
        except subprocess.TimeoutExpired:
            raise UserError(f"tf2onnx was still running after {options.timeout:g} s. Raise --timeout.") from None
        if not result_file.exists():
            printed = done.stderr.decode(errors="replace")[-2000:]
            raise UserError(f"The export to ONNX ended with status {done.returncode}. It printed:\n{printed}")
        result = json.loads(result_file.read_text())
        if "error" in result:
            raise UserError(result["error"])
        if "departures" in result:
            raise WrongConversion([Departure(**fields) for fields in result["departures"]])
        frozen = Frozen.of(trace)
        return onnx.load(model_file), frozen.samples, frozen.specs, frozen.framework
