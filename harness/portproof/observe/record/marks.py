"""How the twin tells the recorder what plain PyTorch calls can't: names, draws, whole operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from portproof.ir.place import Place

PRIMITIVES: dict[str, Callable[..., Any]] = {}


class Marks(Protocol):
    """The twin's way out to whoever runs it."""

    def at(self, operation: str, layer: str, place: Place | None) -> None:
        """The calls that follow stand for this operation (its type, such as "Conv2D") of this layer."""

    def draw(self, key: str, kind: str, shape: Sequence[int]) -> torch.Tensor:
        """A "uniform" (0 to 1), "normal" or "truncated" draw; `key` is as in Observation.draws."""

    def opaque(self, key: str, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The result of an operation that the twin lacks; `key` is as in Observation.opaque."""


# Set while a recorder is at work: called with a primitive's name, tensors and attributes.
primitive_listener: ContextVar[Callable[..., Any] | None] = ContextVar("primitive_listener", default=None)


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Record calls of `function(*tensors, **attributes)` as one node, named after the function."""
    name = function.__name__
    if name in PRIMITIVES:
        raise ValueError(f"two primitives are named {name}")
    PRIMITIVES[name] = function

    @functools.wraps(function)
    def call(*tensors: torch.Tensor | None, **attributes: Any) -> Any:
        listener = primitive_listener.get()
        if listener is None:
            return function(*tensors, **attributes)
        return listener(name, tensors, attributes)

    return call
