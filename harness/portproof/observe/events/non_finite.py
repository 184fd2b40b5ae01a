"""Following a NaN or an infinity back to the operation that made it, forward or backward."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from portproof.ir.place import Place
from portproof.observe.events.tensors import storage_of, tensors_in, unwatched
from portproof.observe.record.dispatch import QuickDispatchMode
from portproof.observe.record.places import user_places

# These put an infinity where they are told to, as a mask does; only what it then causes is a mistake.
_FILLS = ("fill", "full", "where", "scalar_tensor", "lift", "pad")


@dataclass(frozen=True)
class NonFiniteSource:
    operation: str  # empty if the data that it was given held the value already
    backward: bool
    places: tuple[Place, ...]  # of the forward call, even if it was its gradient that failed
    is_nan: bool
    deliberate: bool


class NonFiniteMode(QuickDispatchMode):
    """Hands each non-finite tensor's source on to what is computed from it, so that harmless ones lead nowhere."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: weakref.WeakKeyDictionary[torch.UntypedStorage, NonFiniteSource] = weakref.WeakKeyDictionary()
        self._calls: dict[int, tuple[str, tuple[Place, ...]]] = {}  # by the number of their node in autograd

    def source(self, tensors: Iterable[torch.Tensor]) -> NonFiniteSource | None:
        """Of the first of these that is not finite."""
        return next(iter(self._known(tensors)), None)

    def accidents(self) -> list[NonFiniteSource]:
        """Of the tensors that are still alive."""
        return [source for source in self._sources.values() if source.operation and not source.deliberate]

    def _known(self, tensors: Iterable[torch.Tensor]) -> list[NonFiniteSource]:
        stored = [(tensor, storage_of(tensor)) for tensor in tensors]
        return [
            self._sources[key] for tensor, key in stored if key is not None and key in self._sources and _bad(tensor)
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        given = list(tensors_in((args, kwargs)))
        inherited = self._known(given)
        node = torch._C._current_autograd_node()
        if node is None and (number := torch.autograd._get_sequence_nr() - 1) not in self._calls:
            self._calls[number] = name, user_places()
        result = func(*args, **(kwargs or {}))
        if func.is_view or "empty" in name:
            return result
        for tensor in tensors_in(args[0] if result is None and args else result):
            storage = storage_of(tensor)
            if storage is None or not _bad(tensor):
                continue
            with unwatched():
                is_nan = bool(tensor.isnan().any())
            passed = [source for source in inherited if source.is_nan or not (is_nan and source.deliberate)]
            if passed:
                self._sources[storage] = max(passed, key=lambda source: source.is_nan)
                continue
            operation, places = name, user_places()
            if node is not None:
                operation, places = self._calls.get(node._sequence_nr(), (name, places))
            # What NumPy, a file or a loader's worker supplies has met no operation of ours.
            is_data = not inherited and any(_bad(each) for each in given if storage_of(each) is not storage)
            is_fill = is_data or any(word in name for word in _FILLS)
            operation = "" if is_data and node is None else operation.strip("_")
            self._sources[storage] = NonFiniteSource(
                operation, node is not None, places, is_nan, is_fill and not is_nan
            )
        return result


def _bad(tensor: torch.Tensor) -> bool:
    with unwatched():
        if not tensor.is_floating_point() or tensor.is_meta or storage_of(tensor) is None:
            return False
        return not math.isfinite(tensor.sum()) and not bool(tensor.isfinite().all())  # the sum alone may overflow
