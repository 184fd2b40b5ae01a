"""The user's hooks on gradients, which no recording sees."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from portproof.ir.place import Place
from portproof.observe.record.places import user_places
from portproof_shared.ownership import owner


def _tables(weight: torch.Tensor) -> list[dict[int, Any]]:
    return [hooks for kind in ("_backward_hooks", "_post_accumulate_grad_hooks") if (hooks := getattr(weight, kind))]


@contextlib.contextmanager
def _emptied(tables: Iterable[dict[int, Any]]) -> Iterator[bool]:
    """Autograd holds the very tables, so they are emptied and not replaced."""
    saved = [(hooks, dict(hooks)) for hooks in tables if hooks]
    try:
        for hooks, _ in saved:
            hooks.clear()
        yield bool(saved)
    finally:
        for hooks, held in saved:
            hooks.update(held)


def without_hooks(weights: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[bool]:
    """Yields whether there were any."""
    return _emptied(hooks for weight in weights for hooks in _tables(weight))


@contextlib.contextmanager
def without_activation_hooks(model: nn.Module) -> Iterator[list[Place]]:
    """Those on modules, and those that a forward call puts on tensors. Yields their lines, as they turn up."""
    tables = [
        getattr(module, kind, {}) for module in model.modules() for kind in ("_backward_hooks", "_backward_pre_hooks")
    ]
    places = _lines(tables)

    def ignore(tensor: torch.Tensor, hook: Any) -> RemovableHandle:
        places.extend(user_places()[:1])
        return RemovableHandle(collections.OrderedDict())

    with _emptied(tables), mock.patch.object(torch.Tensor, "register_hook", ignore):
        yield places


def hook_lines(weight: torch.Tensor) -> list[Place]:
    return _lines(_tables(weight))


def _lines(tables: Iterable[dict[int, Any]]) -> list[Place]:
    codes = [getattr(hook, "__code__", None) for hooks in tables for hook in hooks.values()]
    places = [Place(code.co_filename, code.co_firstlineno) for code in codes if code]
    return [place for place in places if owner(place.file) == "user"]
