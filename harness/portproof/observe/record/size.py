"""Refusing a PyTorch side that is too large while it is being built."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.nn.parameter import is_lazy

from portproof_shared.memory import PER_WEIGHT, PER_WEIGHT_IN_ONE_PROCESS, Room


@contextlib.contextmanager
def within_memory(side: str) -> Iterator[None]:
    """A parameter is registered before its initialiser runs, and until then it takes no memory."""
    room, made = Room(PER_WEIGHT if side == "port" else PER_WEIGHT_IN_ONE_PROCESS), 0
    alive: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def count(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        nonlocal made
        if tensor is None or is_lazy(tensor) or tensor.is_meta or id(tensor) in alive:
            return
        alive[id(tensor)] = tensor
        made += tensor.numel()
        if not room.holds(made):
            made = sum(each.numel() for each in alive.values())  # parts may have been thrown away
            room.require_weights(f"The {side}", made)

    with module_hooks.register_module_parameter_registration_hook(count):
        yield
