"""One pass of a PyTorch side, or of a twin, as a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.nn.parameter import is_lazy

from portproof.ir.node import Graph, Origin, Side
from portproof.ir.place import Place
from portproof.ir.reference import Observation, PassName
from portproof.observe.record import draws, setting
from portproof.observe.record.marks import Marks
from portproof.observe.record.program import Batch, Program
from portproof.observe.record.recorder import Recorder

Tensors = dict[str, torch.Tensor]


def run_pass(program: Program, name: PassName, batch: Batch) -> Tensors:
    """Run the user's own code on a copy of the batch, which it may write to."""
    return _call(program, name, {key: value.clone() for key, value in batch.items()})


def _call(program: Program, name: PassName, batch: Batch) -> Tensors:
    return program.losses(batch) if name == "losses" else program.forward(batch, training=name == "train")


def record_program(
    program: Program,
    name: PassName,
    batch: Batch,
    side: Side = "port",
    recorder: Recorder | None = None,
    constants: Collection[str] = (),
) -> Graph:
    """The program is left as it was. The buffers named in `constants` are recorded as their values."""
    if any(is_lazy(parameter) for parameter in program.model.parameters()):
        with torch.no_grad():
            run_pass(program, "eval", batch)
        program.reset()
        program.find_weights()
    recorder = recorder or Recorder(side)
    recorder.builder.built_at = program.made_at
    batch = {key: value.clone() for key, value in batch.items()}
    for key, tensor in batch.items():
        recorder.leaf("input", key, tensor)
    names = [key for key in program.built if key not in constants]
    for key in names:
        recorder.leaf("weight", key, program.tensor(key))
    with program.untouched():
        with _following_modules(program.model, recorder), recorder.recording():
            outputs = _call(program, name, batch)
        graph = recorder.finish(outputs, {key: program.tensor(key) for key in names})
    return record_program(program, name, batch, side, constants=constants) if program.find_weights() else graph


@contextlib.contextmanager
def _following_modules(model: nn.Module, recorder: Recorder) -> Iterator[None]:
    paths = {id(module): path for path, module in model.named_modules()}
    outer: list[Origin] = []

    def enter(module: nn.Module, arguments: Any) -> None:
        outer.append(recorder.context)
        is_stock = next(each for each in type(module).__mro__ if "forward" in vars(each)).__module__.startswith(
            "torch.nn."
        )
        is_network = id(module) in paths and not isinstance(module, nn.modules.loss._Loss)
        recorder.context = Origin(
            layer=paths.get(id(module), recorder.context.layer or type(module).__name__),
            built_at=setting.built_at(module),
            stock=is_stock,
            in_model=is_network or recorder.context.in_model,
        )

    def leave(module: nn.Module, arguments: Any, result: Any) -> None:
        recorder.context = outer.pop()

    with (
        module_hooks.register_module_forward_pre_hook(enter),
        module_hooks.register_module_forward_hook(leave, always_call=True),
    ):
        yield


class _TwinMarks:
    def __init__(self, recorder: Recorder, observed: Observation) -> None:
        self._recorder = recorder
        self._observed = observed
        self._generator = torch.Generator().manual_seed(0)

    def at(self, operation: str, layer: str, place: Place | None) -> None:
        self._recorder.context = replace(self._recorder.context, layer=layer, in_model=True)
        self._recorder.start_call(operation, (place,) if place else ())

    def draw(self, key: str, kind: str, shape: Sequence[int]) -> torch.Tensor:
        with self._recorder.paused():
            tensor = draws.sample(kind, tuple(shape), self._generator)
        self._recorder.draw(key, kind, tensor)
        return tensor

    def opaque(self, key: str, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        builder = self._recorder.builder
        with self._recorder.paused():
            tensor = torch.tensor(self._observed.opaque[key])
            reads = builder.nodes_for({"inputs": list(inputs)})
        builder.bindings.bind(tensor, builder.add(builder.origin.call, tensor, "opaque", name=key, arguments=reads))
        return tensor


def record_twin(
    run: Callable[[Tensors, Tensors, Marks], tuple[Tensors, Tensors]],
    batch: Batch,
    weights: Mapping[str, torch.Tensor],
    observed: Observation,
) -> Graph:
    recorder = Recorder("reference")
    recorder.follows_stack = False
    for key, tensor in batch.items():
        recorder.leaf("input", key, tensor)
    for key, tensor in weights.items():
        recorder.leaf("weight", key, tensor)
    with recorder.recording():
        outputs, updated = run(dict(batch), dict(weights), _TwinMarks(recorder, observed))
    return recorder.finish(outputs, updated)
