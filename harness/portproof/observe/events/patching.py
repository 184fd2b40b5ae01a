"""Wrapping one of PyTorch's functions for the length of a `with` block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of `owner.name(...)` become `wrapper(original, ...)`."""
    original = getattr(owner, name)
    watching = True

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # A `from torch import load` inside the block keeps this function after it.
        return wrapper(original, *args, **kwargs) if watching else original(*args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        watching = False
        setattr(owner, name, original)
