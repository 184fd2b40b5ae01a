"""An .onnx file as the reference: it is imported as an nn.Module, and from there on is a PyTorch reference."""

from __future__ import annotations

import types
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

from portproof.errors import UserError
from portproof.observe.record.program import Program
from portproof.onnx import nodes
from portproof.onnx.importer import transcribe
from portproof.onnx.listing import identifier
from portproof.onnx.unfolding import unfold
from portproof.onnx.validity import make_valid
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.project.settings import DEFAULT_BATCH, InputSpec
from portproof.project.source import Source
from portproof.report.finding import MODEL_CHECKS
from portproof_shared.batches import make_batch

_LEFT_OUT = "An ONNX reference holds only the forward pass of inference. Compare with the TensorFlow code for the rest."
_FOLDED = "Its batch norms are folded, so weights that the port loads can't be compared with its own."


def imported(project: Project, options: Options) -> tuple[Project, Options]:
    """The project with a PyTorch reference that was checked, node by node, against onnxruntime."""
    project, model = opened(project)
    batch = model_inputs(model, make_batch(project.input_specs(), options.seed))
    try:
        port = Program(project.port.load(), options.seed).model
    except UserError:  # building it again, for the checks, will say so
        port = torch.nn.Module()
    is_folded = unfold(model, port, batch) > 0
    listing = transcribe(model, batch)
    names: dict[str, Any] = {"__name__": "reference", "torch": torch, "nn": torch.nn, "F": torch.nn.functional}
    # The source is our own: of the file's text, only identifiers, quoted strings and one-line comments reach it.
    exec(compile(listing.source("Reference"), f"<{project.reference.label}>", "exec"), names)

    def build() -> torch.nn.Module:
        module = names["Reference"]()
        module.load_state_dict(listing.weights())
        return module.eval()

    functions = types.ModuleType("reference")
    vars(functions).update(build=build)
    source = Source(project.reference.label, project.folder, live=functions, stated_framework="torch", onnx=True)
    # `init` is what compares the values of weights that both sides load.
    possible = MODEL_CHECKS if is_folded else (*MODEL_CHECKS, "init")
    checks = tuple(check for check in options.checks if check in possible)
    left_out = " ".join([options.left_out] * (checks != possible) + [_LEFT_OUT] + [_FOLDED] * is_folded)
    return replace(project, reference=source), replace(options, checks=checks, left_out=left_out)


def opened(project: Project) -> tuple[Project, onnx.ModelProto]:
    """The model, and the project with the inputs that the model declares, unless it states its own."""
    model = _read(Path(project.reference.saved or ""))
    if project.settings.inputs:
        return project, model
    inputs: dict[str, InputSpec] = {}
    for value in nodes.inputs(model):
        inputs[identifier(value.name, inputs)] = _declared(value)
    return replace(project, settings=project.settings.model_copy(update={"inputs": inputs})), model


def model_inputs(model: onnx.ModelProto, batch: dict[str, Any]) -> dict[str, Any]:
    """The batch under the model's own names and in its types; matched by name if the names fit, else by order."""
    declared = nodes.inputs(model)
    if len(batch) != len(declared):
        names = ", ".join(value.name for value in declared)
        raise UserError(f"The ONNX model takes {len(declared)} inputs ({names}), but {len(batch)} are stated.")
    by_name = {value.name: value for value in declared}
    order = [by_name[name] for name in batch] if batch.keys() == by_name.keys() else declared
    return {value.name: array.astype(_dtype(value)) for value, array in zip(order, batch.values(), strict=True)}


def _read(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path)
    except Exception as error:  # protobuf's, or onnx's for weights in a file that is missing
        raise UserError(f"Can't read {path.name} as an ONNX model: {error}") from error
    if not model.graph.output:
        raise UserError(f"{path.name} holds no ONNX graph. Export the model again.")
    make_valid(model)
    return model


def _declared(value: onnx.ValueInfoProto) -> InputSpec:
    batch, *rest = nodes.declared_shape(value) or [None, None]
    if None in rest:
        raise UserError(
            f"The ONNX model leaves the size of its input `{value.name}` open. "
            "State it under [inputs.x] in port.toml, or as --input x=2,32,32,3."
        )
    return InputSpec.model_validate({"shape": [batch or DEFAULT_BATCH, *rest], "dtype": _dtype(value)})


def _dtype(value: onnx.ValueInfoProto) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name
