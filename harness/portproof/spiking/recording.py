"""Recording all of a port's steps, with each call of a neuron as one node and no step's tensors kept."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from portproof.ir.node import Graph, Node
from portproof.observe.record.bindings import Bindings, Window
from portproof.observe.record.passes import record_program
from portproof.observe.record.program import Batch, Program
from portproof.observe.record.recorder import Recorder
from portproof.spiking.neurons import Fire, intercepting, spikes_in

NEURON = "neuron"  # the operation of such a node; its arguments are `current`, `module` and `call`
LARGE = 20_000  # cells


@dataclass(frozen=True)
class Recording:
    graph: Graph
    largest_spikes: dict[str, float]  # by neuron


class _ForgetfulBindings(Bindings):
    """Keeps each storage's address taken, but lets its data go."""

    def bind(self, tensor: torch.Tensor, node: Node) -> None:
        super().bind(tensor, node)
        entry: Any = (StorageWeakRef(tensor.untyped_storage()), *self._by_id[id(tensor)][1:])
        self._by_id[id(tensor)] = entry
        if node.op != "detach":
            self._by_window[Window.of(tensor)] = entry


def record_steps(program: Program, batch: Batch, neurons: Sequence[str]) -> Recording:
    recorder = Recorder("port")
    builder = recorder.builder
    builder.bindings = _ForgetfulBindings(builder._merge)
    builder._constant = _compact(builder._constant)  # type: ignore[method-assign, assignment]
    largest = dict.fromkeys(neurons, 0.0)

    def around(name: str, call: int, current: torch.Tensor, fire: Fire) -> Any:
        recorder.start_call(type(program.model.get_submodule(name)).__name__)
        with recorder.paused(), torch.no_grad():
            source = builder.node(current)
            result = fire(current.detach().clone())
            spikes = spikes_in(result)
            largest[name] = max(largest[name], float(spikes.abs().max()))
        with recorder.paused():
            arguments = {"current": source, "module": name, "call": call}
            builder.bindings.bind(spikes, builder.add(NEURON, spikes, "custom", arguments=arguments))
            builder._made_at.clear()
        if spikes.numel() > LARGE:
            _return_freed_memory()
        return result

    # With no weight asking for a gradient, autograd keeps nothing either.
    learning = [parameter for parameter in program.model.parameters() if parameter.requires_grad]
    try:
        for parameter in learning:
            parameter.requires_grad_(False)
        with intercepting(program.model, neurons, around):
            return Recording(record_program(program, "eval", batch, recorder=recorder), largest)
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)


def _return_freed_memory() -> None:
    """Each step's small, lasting records land in the holes that its tensors leave, so glibc can't use those again."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)


def _compact(make: Callable[[torch.Tensor], Node]) -> Callable[[torch.Tensor], Node]:
    """The silence after a first step is a new tensor of zeros at every step; one cell of it is enough."""

    def constant(tensor: torch.Tensor) -> Node:
        node = make(tensor)
        if node.size > 1 and not bool(node.value.any()):
            object.__setattr__(node, "value", node.value.new_zeros(()).expand(node.shape))
        return node

    return constant
