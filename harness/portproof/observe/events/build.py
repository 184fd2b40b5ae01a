"""Watching a model's set-up: every write to its weights, every load, every optimizer that is made."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.nn.parameter import is_lazy

from portproof.ir.place import Place
from portproof.observe.events.patching import wrapped
from portproof.observe.events.writes import Memory, Provenance, RebindMode, Write, WriteMode, Writes
from portproof.observe.record.places import user_places


@dataclass(frozen=True)
class Moment:
    """When something happened, on the same clock as `Write.serial`, and on which line."""

    serial: int
    places: tuple[Place, ...]


@dataclass(frozen=True)
class LoadedTensor:
    """One tensor of a checkpoint."""

    key: str
    shape: tuple[int, ...]
    memory: Memory | None


@dataclass(frozen=True)
class LoadedFile:
    """One call of `torch.load`."""

    places: tuple[Place, ...]
    entries: tuple[LoadedTensor, ...]


@dataclass(frozen=True)
class StateLoad:
    """One call of `load_state_dict`."""

    places: tuple[Place, ...]
    module: nn.Module
    landed: int  # how many of the module's tensors it wrote
    missed: tuple[str, ...]  # the module's keys that it left as they were
    unexpected: tuple[LoadedTensor, ...]


class BuildLog:
    """What `watching` saw. It copies no tensor's values."""

    def __init__(self) -> None:
        self.writes = Writes()
        self.checkpoints: list[LoadedFile] = []
        self.state_loads: list[StateLoad] = []
        # By optimizer, the lines that made each of its schedulers.
        self.schedulers: weakref.WeakKeyDictionary[Any, list[tuple[Place, ...]]] = weakref.WeakKeyDictionary()
        self._optimizers: dict[torch.optim.Optimizer, Moment] = {}

    def history(self, tensor: torch.Tensor) -> list[Write]:
        """Every write to a parameter or buffer, oldest first; none if it was made before the watch."""
        memory = self.writes.memory(tensor)
        return memory.last.history() if memory else []

    def origin(self, tensor: torch.Tensor) -> Provenance | None:
        memory = self.writes.memory(tensor)
        return memory.last.origin if memory else None

    def loaded(self, tensor: torch.Tensor) -> bool:
        """Whether its values came from outside PyTorch: a checkpoint, a file, an array."""
        return self.origin(tensor) in (Provenance.ARRAY, Provenance.FILE)

    def made(self, optimizer: torch.optim.Optimizer) -> Moment | None:
        return self._optimizers.get(optimizer)

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Those made under the watch."""
        return list(self._optimizers)

    def close(self) -> None:
        """The set-up is over: later writes are training."""
        if self.writes.active:
            self.writes.active = False
            self.writes.settle()

    def _read_checkpoint(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        writes = self.writes
        if not writes.active:
            return load(*args, **kwargs)
        writes.active = False
        try:
            content = load(*args, **kwargs)
        finally:
            writes.active = True
        entries = []
        for key, tensor in _named_tensors(content):
            writes.note(tensor, "torch.load", Provenance.FILE)
            entries.append(LoadedTensor(key, tuple(tensor.shape), writes.memory(tensor)))
        self.checkpoints.append(LoadedFile(user_places(), tuple(entries)))
        return content

    def _load_state(self, load: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        writes = self.writes
        if not writes.active or writes.in_state_dict:
            return load(module, *args, **kwargs)
        state = args[0] if args else kwargs.get("state_dict", {})
        start = writes.next_serial()
        writes.in_state_dict = True
        try:
            result = load(module, *args, **kwargs)
        finally:
            writes.in_state_dict = False
        lasts = {key: writes.memory(tensor) for key, tensor in _named_tensors(module) if tensor.is_floating_point()}
        missed = tuple(key for key, memory in lasts.items() if memory is None or memory.last.serial < start)
        spare = {key: state[key] for key in result.unexpected_keys if key in state}
        unexpected = tuple(LoadedTensor(key, tuple(tensor.shape), None) for key, tensor in _named_tensors(spare))
        self.state_loads.append(StateLoad(user_places(), module, len(lasts) - len(missed), missed, unexpected))
        return result

    def _make_optimizer(self, make: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self._optimizers[optimizer] = Moment(self.writes.next_serial(), user_places())

    def _make_scheduler(self, make: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        make(scheduler, *args, **kwargs)
        self.schedulers.setdefault(scheduler.optimizer, []).append(user_places())

    def _register(self, module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if self.writes.active and tensor is not None:
            old = module._parameters.get(name, module._buffers.get(name))
            memory = None if old is None else self.writes.memory(old)
            self.writes.rebind(memory.last if memory else None, tensor)


@contextlib.contextmanager
def watching() -> Iterator[BuildLog]:
    """Log the set-up that runs inside the block."""
    log = BuildLog()
    with (
        wrapped(torch, "load", log._read_checkpoint),
        wrapped(nn.Module, "load_state_dict", log._load_state),
        wrapped(torch.optim.Optimizer, "__init__", log._make_optimizer),
        wrapped(torch.optim.lr_scheduler.LRScheduler, "__init__", log._make_scheduler),
        module_hooks.register_module_parameter_registration_hook(log._register),
        module_hooks.register_module_buffer_registration_hook(log._register),
        WriteMode(log.writes),
        RebindMode(log.writes),
    ):
        yield log
    log.close()


def _named_tensors(content: Any, key: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor under its innermost key: the one that `load_state_dict` would be given."""
    if isinstance(content, torch.Tensor):
        if not is_lazy(content):
            yield key, content
    elif isinstance(content, nn.Module):
        yield from _named_tensors(content.state_dict(keep_vars=True))
    elif isinstance(content, Mapping):
        for inner, value in content.items():
            yield from _named_tensors(value, str(inner))
    elif isinstance(content, (tuple, list)):
        for value in content:
            yield from _named_tensors(value, key)
