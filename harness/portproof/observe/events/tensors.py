"""Looking at a watched program's tensors without disturbing it."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Our own arithmetic must not show up among the program's calls."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        # A list that starts with a number is data, and may be long.
        if isinstance(value, tuple) or (value and not isinstance(value[0], (int, float))):
            for item in value:
                yield from tensors_in(item)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_in(item)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The memory that a tensor shares with its views, or None if it has none of the ordinary kind."""
    with torch._C.DisableTorchFunction():
        if is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            return None
        try:
            return tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            return None


def checksum(tensor: torch.Tensor) -> int:
    """Of the bytes, so that NaN equals itself."""
    with unwatched():
        elements = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
        return zlib.crc32(elements.view(torch.uint8).numpy().data)
