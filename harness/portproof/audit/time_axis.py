"""Time taken for the batch, in a spiking or recurrent network.

A gradient tells which of the last stateful layer's outputs the first prediction is made from. That should be one
sample's time steps. If it is one time step's samples, the state runs along the batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.autograd.graph import Node

from portproof.audit.losses import LOSSES
from portproof.audit.scene import Observer, Scene, TorchCall, Watched
from portproof.ir.place import Place
from portproof.observe.record.setting import built_at
from portproof.report.finding import Finding

_MEMBRANES = ("v", "mem")


class TimeAxis(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._outputs: dict[nn.Module, list[torch.Tensor]] = {}  # since the last backward pass; the latest layer last
        self._called_at: tuple[Place, ...] = ()
        self._has_time = self._seen = False
        self._found: Finding | None = None
        self._would_crash: Finding | None = None

    def after_module(self, module: nn.Module, outputs: list[torch.Tensor]) -> None:
        if self._seen or not (outputs and outputs[0].requires_grad and self.scene.forward):
            return
        if isinstance(module, nn.RNNBase) or any(torch.is_tensor(getattr(module, name, None)) for name in _MEMBRANES):
            self._outputs[module] = [*self._outputs.pop(module, ()), outputs[0]]
            self._called_at, self._has_time = self.scene.forward.places, True

    def before_call(self, call: TorchCall) -> None:
        if call.name not in LOSSES or not self._outputs or self._seen:
            return
        prediction, target = call.argument(0, "input"), call.argument(1, "target")
        if not (prediction.requires_grad and prediction.ndim and target.ndim):
            return
        layer, outputs = list(self._outputs.items())[-1]
        with contextlib.suppress(RuntimeError):  # checkpointing allows no such gradient
            reach = _reach(layer, outputs, prediction[0])
            if reach is None:
                return
            self._seen = True
            steps, samples = reach.shape
            # A prediction for each time step and sample may keep both axes.
            keeps_both = prediction.ndim > 2 or (prediction.shape == reach.shape and target.shape == reach.shape)
            if len(target) != steps or steps < 2 or keeps_both:
                return
            if len(prediction) == steps and reach[0, 1:].any() and not reach[1:].any():
                self._found = self._finding(layer, call, steps, samples)
            elif len(prediction) == samples != steps:
                self._would_crash = self._finding(layer, call, steps, samples)

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        self._outputs, self._would_crash = {}, None

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        if self._has_time:
            found = self._found or (self._would_crash if crash else None)
            otherwise = "No loss function of PyTorch's was seen to depend on a stateful layer's outputs."
            yield Watched("forward", "time and batch axes", [found] if found else [], self._seen, otherwise)

    def _finding(self, layer: nn.Module, call: TorchCall, steps: int, samples: int) -> Finding:
        is_stock = isinstance(layer, nn.RNNBase)
        return Finding(
            "axis",
            "error",
            "forward",
            f"Time and batch are confused: {type(layer).__name__} runs {steps} time steps on {samples} samples, "
            f"but the loss takes those {steps} time steps for the samples.",
            fix=f"Set batch_first={not layer.batch_first}, or transpose its input."
            if is_stock
            else "Put time first, as (time, batch, ...), and average the output over that axis.",
            confirmed=True,
            port=(self.scene.module_names().get(id(layer), type(layer).__name__),),
            where=(*built_at(layer)[: int(is_stock)], *self._called_at[:1], *call.places[:1], *self._called_at[1:]),
        )


def _reach(layer: nn.Module, outputs: list[torch.Tensor], row: torch.Tensor) -> torch.Tensor | None:
    """For each time step and sample of the layer's outputs, whether `row` depends on it."""
    is_sequence = isinstance(layer, nn.RNNBase) or getattr(layer, "step_mode", "s") == "m"
    outputs = outputs[-1:] if is_sequence else outputs
    if len({output.shape for output in outputs}) > 1 or outputs[0].ndim < 2 + is_sequence:
        return None
    # Unequal weights, since the sum of a softmax is constant.
    weights = torch.arange(1, row.numel() + 1).reshape(row.shape).to(row)
    gradients = torch.autograd.grad(row, outputs, weights, retain_graph=True, materialize_grads=True)
    whole = gradients[0] if is_sequence else torch.stack(gradients)
    whole = whole.transpose(0, 1) if getattr(layer, "batch_first", False) else whole
    reach = whole.flatten(2).ne(0).any(2)
    return reach if reach.any() else None
