"""State that one batch leaves in a module, and the next batch reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.autograd.graph import Node

from portproof.audit.losses import LOSSES
from portproof.audit.scene import (
    NO_MODEL,
    NO_VALIDATION,
    TOO_FEW,
    Batch,
    Forward,
    Observer,
    Scene,
    TorchCall,
    Watched,
    made_at,
    node_of,
    notes,
)
from portproof.ir.place import Place
from portproof.observe.events.tensors import tensors_in
from portproof.report.finding import Finding

_CLEARING = frozenset({"zero", "fill", "copy"})
_NOT_STATE = frozenset({"_parameters", "_modules"})


@dataclass(frozen=True)
class Kept:
    """A tensor that a forward left on a module."""

    module: nn.Module
    attribute: str
    tensor: torch.Tensor
    version: int
    passes_before: int
    batches_before: int
    age: int  # how many forwards in a row have built it up


class State(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._before: dict[int, torch.Tensor] = {}
        self._kept: dict[int, Kept] = {}
        self._carried: list[tuple[Kept, tuple[Place, ...], tuple[Place, ...]]] = []
        self._shuffled = False
        self._spent: tuple[Place, ...] = ()  # a call that the latest backward pass shares with an earlier one
        self._batches = 0  # that a loader gave, or that were scored after as many time steps as training takes
        self._age = self._time_steps = 0  # of the latest forward's state, and the most in training
        self._trained: set[tuple[int, str]] = set()  # the modules' attributes that held a graph
        self._streams = False  # training carries state from batch to batch, so validation may too
        self._scored_on: list[torch.Tensor] = []
        self._latest_inputs: list[torch.Tensor] = []
        self._validated: set[tuple[int, int]] = set()  # when forwards ran without gradients
        self._has_run = False
        self._leaked: list[tuple[Kept, tuple[Place, ...], tuple[Place, ...]]] = []

    def after_batch(self, batch: Batch) -> None:
        self._batches += 1

    def before_forward(self, forward: Forward) -> None:
        self._before = {id(tensor): tensor for _, _, tensor in _attributes(forward.module)}
        if self._scored_on and not all(map(torch.equal, self._scored_on, forward.inputs)):
            self._batches += 1
        self._age, self._scored_on, self._has_run = 1, [], True
        if not forward.with_gradients:
            self._validated.add((len(self.scene.steps.backwards), self._batches))

    def after_forward(self, forward: Forward, outputs: list[torch.Tensor]) -> None:
        sizes = {size for tensor in forward.inputs for size in tensor.shape[:2]}
        passes = len(self.scene.steps.backwards)
        for module, attribute, tensor in _attributes(forward.module):
            per_sample = tensor.ndim > 1 and tensor.is_floating_point() and sizes & set(tensor.shape[:2])
            if node_of(tensor) is not None:
                self._trained.add((id(module), attribute))
                self._time_steps = max(self._time_steps, self._age)
            is_state = (id(module), attribute) in self._trained and (per_sample or node_of(tensor) is not None)
            if id(tensor) not in self._before and (is_state or (per_sample and _can_be_cleared(module))):
                kept = Kept(module, attribute, tensor, _version(tensor), passes, self._batches, self._age)
                self._kept[id(tensor)] = kept
        self._latest_inputs = [] if forward.with_gradients else forward.inputs
        current = {id(tensor) for _, _, tensor in _attributes(forward.module)}
        for key in self._before.keys() - current:
            self._kept.pop(key, None)
        self._before = {}

    def before_call(self, call: TorchCall) -> None:
        forward, passes = self.scene.forward, len(self.scene.steps.backwards)
        if forward is None:
            self._shuffled |= call.name == "randperm" or (call.name in ("randint", "rand", "randn") and passes > 0)
            if (call.name in LOSSES or call.name == "eq") and self._age == self._time_steps:
                self._scored_on = self._latest_inputs
        for tensor in call.inputs:
            kept = self._kept.get(id(tensor))
            if kept is None or kept.version != _version(tensor):
                continue
            # Detaching is how truncated backpropagation carries state on purpose.
            if call.name in ("detach", "data"):
                self._streams |= kept.passes_before < passes
            elif call.name in _CLEARING:
                del self._kept[id(tensor)]
            elif forward is not None:
                self._read(kept, forward, call)

    def _read(self, kept: Kept, forward: Forward, call: TorchCall) -> None:
        self._age = max(self._age, kept.age + 1)
        if kept.passes_before < len(self.scene.steps.backwards):
            self._carried.append((self._kept.pop(id(kept.tensor)), forward.places, call.places))
        elif kept.batches_before < self._batches and kept.tensor.grad_fn is not None:
            self._streams = True
        elif kept.batches_before < self._batches and (id(kept.module), kept.attribute) in self._trained:
            self._leaked.append((self._kept.pop(id(kept.tensor)), forward.places, call.places))

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        passes = len(self.scene.steps.backwards)
        old = [node for node in nodes if made_at(node) and notes(node).setdefault("first pass", passes) < passes]
        self._spent = made_at(old[0]) if old else ()

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        passes = len(self.scene.steps.backwards)
        found, seen = list(self._in_training(crash)), self._has_run and passes > 1
        yield Watched("state", "between training batches", found, seen, TOO_FEW if self._has_run else NO_MODEL)
        is_meant = self._streams or bool(self._carried and not found)
        leaks = [self._finding(self._leaked, "validation batch")] if self._leaked and not found and not is_meant else []
        seen = len(self._validated) > len({passes for passes, _ in self._validated}) or not self._trained
        yield Watched("state", "between validation batches", leaks, seen and bool(self._validated), NO_VALIDATION)

    def _finding(self, carried: list[tuple[Kept, tuple[Place, ...], tuple[Place, ...]]], batch: str) -> Finding:
        names = self.scene.module_names()
        kept, model_call, read = carried[0]
        port = (f"{names.get(id(k.module), type(k.module).__name__)}.{k.attribute}" for k, _, _ in carried)
        return Finding(
            "state-not-reset",
            "error",
            "state",
            f"`{kept.attribute}` keeps its value from one {batch} to the next, which starts where it ended.",
            fix=f"Reset it for every {batch} (in SpikingJelly, functional.reset_net(model)). "
            "To carry it along one long sequence, detach it between steps.",
            confirmed=True,
            port=tuple(dict.fromkeys(port)),
            where=(*model_call[:1], *made_at(kept.tensor.grad_fn)[:1], *read[:1], *model_call[1:]),
        )

    def _in_training(self, crash: BaseException | None) -> Iterator[Finding]:
        # Detached state may follow one long sequence on purpose, but not if the batches come in random order.
        if carried := [item for item in self._carried if item[0].tensor.grad_fn is not None or self._shuffled]:
            yield self._finding(carried, "batch")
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


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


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
