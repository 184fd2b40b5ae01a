"""The user's hooks on the gradients of weights. They may clip, and then stand for a setting of the optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from portproof.ir.place import Place
from portproof_shared.ownership import owner


def _tables(weight: torch.Tensor) -> list[dict[int, Any]]:
    return [hooks for kind in ("_backward_hooks", "_post_accumulate_grad_hooks") if (hooks := getattr(weight, kind))]


@contextlib.contextmanager
def without_hooks(weights: Iterable[torch.Tensor]) -> Iterator[bool]:
    """Yields whether there were any. Autograd holds the very tables, so they are emptied and not replaced."""
    saved = [(hooks, dict(hooks)) for weight in weights for hooks in _tables(weight)]
    try:
        for hooks, _ in saved:
            hooks.clear()
        yield bool(saved)
    finally:
        for hooks, held in saved:
            hooks.update(held)


def hook_lines(weight: torch.Tensor) -> list[Place]:
    codes = [getattr(hook, "__code__", None) for hooks in _tables(weight) for hook in hooks.values()]
    places = [Place(code.co_filename, code.co_firstlineno) for code in codes if code]
    return [place for place in places if owner(place.file) == "user"]
