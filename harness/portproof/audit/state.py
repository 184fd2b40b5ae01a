"""State that one batch leaves in a module, and the next batch reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.autograd.graph import Node

from portproof.audit.scene import Call, Forward, Observer, Scene, made_at, node_of, notes
from portproof.ir.place import Place
from portproof.observe.events.tensors import tensors_in
from portproof.report.finding import Finding

_NOT_STATE = frozenset({"_parameters", "_modules"})


@dataclass(frozen=True)
class Kept:
    """A tensor that a forward left on a module."""

    module: nn.Module
    attribute: str
    tensor: torch.Tensor
    version: int
    passes_before: int


class State(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._before: dict[int, torch.Tensor] = {}
        self._kept: dict[int, Kept] = {}
        self._carried: list[tuple[Kept, tuple[Place, ...], tuple[Place, ...]]] = []
        self._shuffled = False
        self._spent: tuple[Place, ...] = ()  # a call that the latest backward pass shares with an earlier one

    def before_forward(self, forward: Forward) -> None:
        self._before = {id(tensor): tensor for _, _, tensor in _attributes(forward.module)}

    def after_forward(self, forward: Forward, outputs: list[torch.Tensor]) -> None:
        sizes = {size for tensor in forward.inputs for size in tensor.shape[:2]}
        passes = len(self.scene.steps.backwards)
        for module, attribute, tensor in _attributes(forward.module):
            per_sample = tensor.ndim > 1 and tensor.is_floating_point() and sizes & set(tensor.shape[:2])
            is_state = node_of(tensor) is not None or (per_sample and _can_be_cleared(module))
            if id(tensor) not in self._before and is_state and not tensor.is_inference():
                self._kept[id(tensor)] = Kept(module, attribute, tensor, tensor._version, passes)
        current = {id(tensor) for _, _, tensor in _attributes(forward.module)}
        for key in self._before.keys() - current:
            self._kept.pop(key, None)
        self._before = {}

    def before_call(self, call: Call) -> None:
        forward, passes = self.scene.forward, len(self.scene.steps.backwards)
        if forward is None:
            self._shuffled |= call.name == "randperm" or (call.name in ("randint", "rand", "randn") and passes > 0)
            return
        for tensor in call.inputs:
            kept = self._kept.get(id(tensor))
            # Detaching is how truncated backpropagation carries state on purpose.
            if kept and kept.passes_before < passes and kept.version == tensor._version and call.name != "detach":
                self._carried.append((self._kept.pop(id(tensor)), forward.places, call.places))

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        passes = len(self.scene.steps.backwards)
        old = [node for node in nodes if made_at(node) and notes(node).setdefault("first pass", passes) < passes]
        self._spent = made_at(old[0]) if old else ()

    def findings(self, crash: BaseException | None) -> Iterator[Finding]:
        # Detached state may follow one long sequence on purpose, but not if the batches come in random order.
        carried = [item for item in self._carried if item[0].tensor.grad_fn is not None or self._shuffled]
        if carried:
            names = self.scene.module_names()
            kept, model_call, read = carried[0]
            port = (f"{names.get(id(k.module), type(k.module).__name__)}.{k.attribute}" for k, _, _ in carried)
            yield Finding(
                "state-not-reset",
                "error",
                "state",
                f"`{kept.attribute}` keeps its value from one batch to the next, which starts where it ended.",
                fix="Reset it for every batch (in SpikingJelly, functional.reset_net(model)). "
                "To carry it along one long sequence, detach it between steps.",
                confirmed=True,
                port=tuple(dict.fromkeys(port)),
                where=(*model_call[:1], *made_at(kept.tensor.grad_fn)[:1], *read[:1], *model_call[1:]),
            )
        elif self._spent and self.scene.steps.steps and "backward through the graph a second time" in str(crash):
            yield Finding(
                "state-not-reset",
                "error",
                "state",
                "A tensor from an earlier step is carried into this one with its graph, which that step has freed.",
                fix="Compute it anew for every batch, or detach it between steps.",
                confirmed=True,
                where=self._spent,
            )


def _attributes(model: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """Buffers and plain attributes, and what dicts such as SpikingJelly's `_memories` hold."""
    for module in model.modules():
        for name, value in vars(module).items():
            if name not in _NOT_STATE:
                for attribute, inner in value.items() if isinstance(value, Mapping) else [(name, value)]:
                    for tensor in tensors_in(inner):
                        if not isinstance(tensor, nn.Parameter):
                            yield module, str(attribute), tensor


def _can_be_cleared(module: nn.Module) -> bool:
    """With no graph to show where it came from, this tells a sample's state from a queue or a codebook."""
    names = vars(type(module)).keys() | {"reset"}
    clearers = (name for name in names if name.startswith(("reset", "clear", "init_hidden", "init_state")))
    return any(callable(getattr(module, name, None)) and "param" not in name for name in clearers)
