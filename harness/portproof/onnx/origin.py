"""The ONNX model that a draft is made from, with the real reference's results to hold the draft to."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from portproof.errors import UserError
from portproof.frontends.trace import process
from portproof.frontends.trace.launch import start
from portproof.onnx import nodes, reference
from portproof.onnx.frozen import Frozen, FrozenSample
from portproof.onnx.runtime import Runtime
from portproof.onnx.steps import WrongConversion, WrongNode
from portproof.project.options import Options
from portproof.project.project import Project
from portproof_shared.batches import make_batch


@dataclass(frozen=True)
class Original:
    model: onnx.ModelProto
    samples: list[FrozenSample]
    specs: Sequence[dict[str, Any]]  # of the inputs
    framework: str  # which computed the samples' outputs
    export: tuple[float, float] | None = None  # the error of the export from TensorFlow, and its limit


def original_of(project: Project, options: Options) -> Original:
    return _from_onnx(project, options) if project.reference.onnx else _from_tensorflow(project, options)


def _from_onnx(project: Project, options: Options) -> Original:
    project, model = reference.opened(project)
    session, paths, samples = Runtime(model), nodes.output_paths(model), []
    for index in range(2):
        batch = make_batch(project.input_specs(), options.seed, index)
        inputs = reference.model_inputs(model, batch)
        samples.append(FrozenSample(inputs, {paths[name]: value for name, value in session.run(inputs).items()}))
    return Original(model, samples, project.input_specs(), "onnxruntime")


def _from_tensorflow(project: Project, options: Options) -> Original:
    options.progress("Freezing the reference")
    trace = start(project, options, freeze=True).result()
    options.progress("Exporting to ONNX")
    with tempfile.TemporaryDirectory(prefix="portproof-") as scratch:
        trace_file, model_file, result_file = files = [Path(scratch, name) for name in ("trace", "m.onnx", "result")]
        with trace_file.open("wb") as stream:
            trace.copy_to(stream)
        command = [sys.executable, "-m", "portproof.onnx.exporter", *map(str, files)]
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
        if "wrong_nodes" in result:
            raise WrongConversion([WrongNode(**fields) for fields in result["wrong_nodes"]])
        frozen = Frozen.of(trace)
        return Original(onnx.load(model_file), frozen.samples, frozen.specs, frozen.framework, tuple(result["export"]))
