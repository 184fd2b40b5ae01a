"""What the observers of a running script share: its modules, its parameters, and the events that they hear of."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy

from portproof.ir.place import Place
from portproof.observe.events.build import BuildLog
from portproof.observe.events.steps import Step, StepLog, parameters_of
from portproof.observe.events.tensors import tensors_in
from portproof.observe.record.places import user_places
from portproof.report.finding import Finding

NO_BACKWARD = "No backward pass was seen."
NO_MODEL = "No nn.Module was called on the way to a loss."
NO_VALIDATION = "No validation ran within the audited steps. Give --steps more than an epoch, or a small data set."
TOO_FEW = "Too few steps were seen. Raise --steps."


@dataclass
class TorchCall:
    """One call of a PyTorch function. `outputs` is empty until it has returned."""

    name: str  # without underscores at either end, so `x - y`, `y.__rsub__(x)` and `x.sub_(y)` read alike
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[torch.Tensor]
    layer: tuple[Place, ...]  # the line that constructed the stock layer whose forward makes this call
    outputs: list[torch.Tensor] = field(default_factory=list)

    @functools.cached_property
    def places(self) -> tuple[Place, ...]:
        return user_places()

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)


@dataclass(eq=False)
class Forward:
    """One outermost call of a module that has parameters."""

    module: nn.Module
    places: tuple[Place, ...]
    inputs: list[torch.Tensor]
    with_gradients: bool


@dataclass(frozen=True)
class Batch:
    """What a DataLoader gave."""

    loader: torch.utils.data.DataLoader[Any]
    made_at: tuple[Place, ...]  # the loader's construction
    tensors: list[torch.Tensor]


@dataclass(frozen=True)
class Watched:
    """One entry of the ledger. It passes only if the script did what is watched for, and did it right."""

    check: str
    subject: str
    findings: Iterable[Finding]
    seen: bool
    otherwise: str  # why it was not seen, and what would show it


class Scene:
    """The running script, as far as it has shown itself."""

    steps: StepLog

    def __init__(self, build: BuildLog) -> None:
        self.build = build
        self.stack: list[nn.Module] = []
        self.forward: Forward | None = None
        self.called: dict[int, nn.Module] = {}
        self.parents: dict[int, nn.Module] = {}
        self.used: dict[int, nn.Parameter] = {}  # those that some call has computed with
        self.hidden: dict[str, None] = {}  # what ran where no observer could see it

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(dict.fromkeys([*self.build.optimizers, *(step.optimizer for step in self.steps.steps)]))

    def parameters(self) -> list[torch.Tensor]:
        held = {id(p): p for optimizer in self.optimizers() for p in parameters_of(optimizer)}
        return [parameter for parameter in (held | self.used).values() if not is_lazy(parameter)]

    def models(self) -> list[nn.Module]:
        """The outermost modules of which some part has run."""
        known = {**self.called, **self.parents}
        inner = {id(child) for module in known.values() for child in module.children()}
        roots = [module for key, module in known.items() if key not in inner]
        shares = {id(root): {id(parameter) for parameter in root.parameters()} & self.used.keys() for root in roots}
        models = []
        covered: set[int] = set()
        # A slice of a Sequential, or the model that a backbone was cut from, adds nothing.
        for root in sorted(roots, key=lambda root: -len(shares[id(root)])):
            if shares[id(root)] - covered:
                models.append(root)
                covered |= shares[id(root)]
        return models

    def named_models(self) -> dict[str, nn.Module]:
        """By the prefix of their tensors' names: none for a single model, else its class."""
        models = self.models()
        if len(models) == 1:
            return {"": models[0]}
        named: dict[str, nn.Module] = {}
        for model in models:
            label = type(model).__name__
            twins = sum(type(other).__name__ == label for other in named.values())
            named[f"{label}#{twins + 1}." if twins else f"{label}."] = model
        return named

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every floating-point parameter and buffer, each under one name."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, model in self.named_models().items():
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                if not is_lazy(tensor) and tensor.is_floating_point():
                    found.setdefault(id(tensor), (prefix + name, tensor))
        for number, loose in enumerate([p for p in self.parameters() if id(p) not in found], 1):
            found[id(loose)] = (f"parameter {number} outside any module {tuple(loose.shape)}", loose)
        return dict(found.values())

    def module_names(self) -> dict[int, str]:
        models = reversed(self.named_models().items())
        return {
            id(module): (prefix + name).rstrip(".") or type(module).__name__
            for prefix, model in models
            for name, module in model.named_modules()
        }


class Observer:
    """Looks for one family of mistakes. Its methods run unwatched, with gradients as the script has them."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    def before_call(self, call: TorchCall) -> None:
        """A function is about to run, and may raise."""

    def after_call(self, call: TorchCall) -> None:
        """A function has returned."""

    def before_forward(self, forward: Forward) -> None:
        """A model is about to run."""

    def after_module(self, module: nn.Module, outputs: list[torch.Tensor]) -> None:
        """Any module has returned."""

    def after_forward(self, forward: Forward, outputs: list[torch.Tensor]) -> None:
        """A model has returned."""

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        """`nodes` is the whole graph behind `roots`."""

    def before_step(self, step: Step) -> None:
        """The optimizer has not yet moved anything."""

    def after_batch(self, batch: Batch) -> None:
        """A DataLoader has given a batch."""

    def watches(self, crash: BaseException | None) -> Iterable[Watched]:
        """Asked once the script has stopped."""
        raise NotImplementedError

    def pin(self, outputs: Iterable[torch.Tensor], item: Any) -> None:
        """Leave `item` on the autograd graph, so that it counts only if a loss turns out to depend on `outputs`."""
        for output in outputs:
            if node := node_of(output):
                notes(node).setdefault(type(self), []).append(item)

    def pinned(self, nodes: list[Node]) -> list[Any]:
        return [item for node in nodes for item in notes(node).get(type(self), ())]


def graph_behind(tensors: Any) -> Iterator[Node]:
    seen: set[Node] = set()
    queue = [node_of(tensor) for tensor in tensors_in(tensors)]
    while queue:
        node = queue.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            queue += [following for following, _ in node.next_functions]


def made_at(node: Node | None) -> tuple[Place, ...]:
    """The lines of the call that made a node."""
    return notes(node).get("places", ()) if node is not None else ()


def node_of(tensor: torch.Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view of a parameter that was made and written under no_grad
        return None


def notes(node: Any) -> dict[Any, Any]:
    """What we have left on a node. (PyTorch's annotations call this attribute a method.)"""
    return node.metadata
