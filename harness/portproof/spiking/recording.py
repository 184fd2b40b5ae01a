"""Recording all of a port's steps, with each call of a neuron as one node and no step's tensors kept."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from portproof.ir.node import Graph
from portproof.observe.record.passes import record_program
from portproof.observe.record.program import Batch, Program
from portproof.observe.record.recorder import Recorder
from portproof.spiking.neurons import Fire, intercepting, spikes_in

NEURON = "neuron"  # the operation of such a node; its arguments are `current`, `module` and `call`
LARGE = 20_000  # elements


def record_steps(program: Program, batch: Batch, neurons: Sequence[str]) -> tuple[Graph, dict[str, float]]:
    """The graph, and each neuron's largest spike."""
    recorder = Recorder("port", keeps_data=False)
    largest = dict.fromkeys(neurons, 0.0)

    def around(name: str, call: int, current: torch.Tensor, fire: Fire) -> Any:
        recorder.start_call(type(program.model.get_submodule(name)).__name__)
        with recorder.paused(), torch.no_grad():
            result = fire(current.detach().clone())
            spikes = spikes_in(result)
            largest[name] = max(largest[name], float(spikes.abs().max()))
        recorder.as_one_node(NEURON, spikes, current=current, module=name, call=call)
        if spikes.numel() > LARGE:
            _return_freed_memory()
        return result

    with contextlib.ExitStack() as stack:
        # With no weight asking for a gradient, autograd keeps nothing either.
        for parameter in program.model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        stack.enter_context(intercepting(program.model, neurons, around))
        return record_program(program, "eval", batch, recorder=recorder), largest


def _return_freed_memory() -> None:
    """Each step's small, lasting records land in the holes that its tensors leave, so glibc can't use those again."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
