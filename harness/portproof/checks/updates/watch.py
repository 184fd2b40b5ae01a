"""A few real steps of the port under watch, for the lines that its findings point at."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from portproof.checks.updates.trainer import TorchTrainer
from portproof.ir.place import Place
from portproof.observe.events.patching import wrapped
from portproof.observe.events.steps import StepLog, watching_steps
from portproof.observe.events.tensors import storage_of, tensors_in
from portproof.observe.record.places import user_places
from portproof_shared.trainer import StepTrial


class WriteWatch(TorchFunctionMode):
    """Notes the user's lines that write to a gradient, a parameter or another tensor, however they spell it."""

    def __init__(self, trainer: TorchTrainer) -> None:
        super().__init__()
        self.gradients: list[Place] = []
        self.weights: dict[str, list[Place]] = {}
        self.others: list[Place] = []  # such as an average's update
        self.made: list[tuple[Place, ...]] = []  # optimizers that the step makes itself
        self.evaluating: dict[str, tuple[Place, ...]] = {}  # modules that ran in evaluation mode, and who said so
        self._trainer = trainer
        self._owners: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        with self._watching() as log:
            trainer.restart()
            for call in range(3 * trainer.length if trainer.own_step else 0):
                with self if call < trainer.length else contextlib.nullcontext():
                    trainer.call(call, StepTrial())
        self.log: StepLog = log
        if self.evaluating and trainer.has_losses:
            in_step, self.evaluating = self.evaluating, {}
            with self._watching():
                trainer.losses(0)
            self.evaluating = {name: places for name, places in in_step.items() if name not in self.evaluating}

    @contextlib.contextmanager
    def _watching(self) -> Iterator[StepLog]:
        model = self._trainer.program.model
        names = {module: name for name, module in model.named_modules()}
        switched: dict[torch.nn.Module, tuple[Place, ...]] = {}

        def switch(train: Callable[..., Any], module: torch.nn.Module, mode: bool = True) -> Any:
            switched[module] = user_places()
            return train(module, mode)

        def run(module: torch.nn.Module, arguments: Any) -> None:
            if module in names and not module.training:
                self.evaluating.setdefault(names[module], switched.get(module, ()))

        def make(construct: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.made.append(user_places())
            construct(*args, **kwargs)

        with (
            wrapped(torch.nn.Module, "train", switch),
            wrapped(torch.optim.Optimizer, "__init__", make),
            torch.nn.modules.module.register_module_forward_pre_hook(run),
            watching_steps(model.parameters) as log,
        ):
            yield log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name in ("__set__", "__setitem__", "__imul__", "__itruediv__", "__iadd__", "__isub__")
        in_place = in_place or (name.endswith("_") and not name.endswith(("__", "zero_", "grad_", "detach_")))
        if in_place and args and not self._trainer.in_update and args[-1] is not None:
            self._note(func, next(tensors_in(args[0]), None))
        result = func(*args, **(kwargs or {}))
        if name in ("mul", "__rmul__", "lerp") and not self._trainer.in_update and not result.requires_grad:
            self._note(func, result)  # a new average in place of the old one
        return result

    def _note(self, func: Any, written: torch.Tensor | None) -> None:
        storage = None if written is None else storage_of(written)
        if written is None or storage is None or (torch.is_grad_enabled() and written.grad_fn is not None):
            return
        if storage not in self._owners:
            for name in self._trainer.patterns:
                parameter = self._trainer.program.tensor(name)
                for tensor, owner in ((parameter, name), (parameter.grad, "")):
                    if tensor is not None and (own := storage_of(tensor)) is not None:
                        self._owners[own] = owner
        if func == torch.Tensor.grad.__set__ or self._owners.get(storage) == "":  # type: ignore[union-attr]
            self.gradients += user_places()[:2]
        elif storage in self._owners:
            self.weights.setdefault(self._owners[storage], []).extend(user_places()[:2])
        elif written.numel() > 1 and any(written.shape == each.shape for each in self._trainer.start.values()):
            self.others += user_places()[:2]

    @property
    def updates(self) -> tuple[Place, ...]:
        """The calls of an optimizer's step."""
        return tuple(dict.fromkeys(place for step in self.log.steps for place in _own(step.places)))

    @property
    def backwards(self) -> tuple[Place, ...]:
        return tuple(dict.fromkeys(place for event in self.log.backwards for place in _own(event.places)))

    @property
    def ticks(self) -> tuple[Place, ...]:
        """The calls of a scheduler's step."""
        return tuple(dict.fromkeys(place for event in self.log.scheduler_steps for place in _own(event.places)))


def _own(places: tuple[Place, ...]) -> list[Place]:
    return [place for place in places if not place.library][:1]
