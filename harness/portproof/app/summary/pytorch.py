"""The summary of a PyTorch model, or of a file of its weights."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from portproof.app.summary.table import LayerRow, Summary, Variable
from portproof.errors import UserError
from portproof.observe.record import setting
from portproof.observe.record.program import Program
from portproof.project.project import Project
from portproof.project.source import Source
from portproof.project.torch_files import holds_only_weights, read_weights
from portproof_shared.batches import make_batch
from portproof_worker.summary import variable_row


def summarise(project: Project, source: Source, inputs: list[dict[str, Any]], seed: int) -> Summary:
    if source.saved is not None and holds_only_weights(source.saved):
        variables = [_variable(name, tensor, None) for name, tensor in read_weights(source.saved).items()]
        return Summary(source.label, "PyTorch weights", [], [], variables)
    with setting.building():
        program = Program(source.load(), seed)
    remarks = [] if inputs else ["Output shapes need an input: state one in port.toml, or with --input."]
    shapes: dict[str, list[int | None] | None] = {}
    for batch in _layouts(project, inputs, seed) if inputs else ():
        try:
            shapes, remarks = _output_shapes(program, batch), []
            break
        except UserError as error:
            remarks = remarks or [f"Output shapes are missing, since the model did not run. {error}"]
    program.find_weights()
    weights = program.weights
    modules = dict(_layers(program.model))
    layers = [
        LayerRow(
            name or "(model)",
            type(modules[name]).__name__,
            shapes.get(name),
            sum(program.tensor(weight).numel() for weight in weights if weight.rpartition(".")[0] == name),
        )
        for name in dict.fromkeys([*shapes, *modules])  # as they ran, then those that did not
    ]
    variables = [_variable(name, program.tensor(name), weight.trainable) for name, weight in weights.items()]
    version = ".".join(torch.__version__.split(".")[:2])
    return Summary(source.label, f"PyTorch {version}", inputs, layers, variables, remarks)


def _variable(name: str, tensor: torch.Tensor, trainable: bool | None) -> Variable:
    return Variable(**variable_row(name, tensor.detach().float().numpy(), trainable))


def _layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """The innermost modules, and any other with weights of its own."""
    for name, module in model.named_modules():
        if next(module.children(), None) is None or next(module.parameters(recurse=False), None) is not None:
            yield name, module


def _layouts(project: Project, inputs: list[dict[str, Any]], seed: int) -> Iterator[dict[str, torch.Tensor]]:
    """The batch as port.toml lays it out; where that doesn't say, as it is and then with channels first."""
    arrays = make_batch(inputs, seed)
    for channels_first in (False, True):
        batch = {}
        for name, array in arrays.items():
            tensor, spec = torch.from_numpy(array), project.settings.inputs.get(name)
            if spec is not None and spec.port_axes is not None:
                tensor = tensor.permute(spec.port_axes)
            elif channels_first and tensor.ndim > 2:
                tensor = tensor.movedim(-1, 1)
            dtype = (spec and spec.port_dtype) or array.dtype.name.replace("int32", "int64")
            batch[name] = tensor.to(getattr(torch, dtype)).contiguous()
        yield batch


def _output_shapes(program: Program, batch: dict[str, torch.Tensor]) -> dict[str, list[int | None] | None]:
    shapes: dict[str, list[int | None] | None] = {}

    def note(name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        while isinstance(output, tuple | list) and output:
            output = output[0]
        shapes.setdefault(name, list(output.shape) if isinstance(output, torch.Tensor) else None)

    hookable = [pair for pair in _layers(program.model) if not isinstance(pair[1], torch.jit.ScriptModule)]
    hooks = [module.register_forward_hook(partial(note, name)) for name, module in hookable]
    try:
        with torch.no_grad():
            program.forward(batch)
    finally:
        for hook in hooks:
            hook.remove()
    return shapes
