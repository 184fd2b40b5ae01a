"""Following a NaN or an infinity back to the operation that made it, forward or backward."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from portproof.checks.updates.sides import Sides
from portproof.ir.place import Place
from portproof.observe.events.tensors import storage_of, tensors_in, unwatched
from portproof.observe.record.dispatch import QuickDispatchMode
from portproof.observe.record.places import user_places
from portproof.report.finding import Finding
from portproof_shared.trainer import Trial

# These put an infinity where they are told to, as a mask does; only what it then causes is a mistake.
_FILLS = ("fill", "full", "where", "scalar_tensor", "lift", "pad")


@dataclass(frozen=True)
class Source:
    operation: str
    backward: bool
    places: tuple[Place, ...]  # of the forward call, even if it was its gradient that failed
    is_nan: bool
    deliberate: bool


class NonFiniteMode(QuickDispatchMode):
    """Hands each non-finite tensor's source on to what is computed from it, so that harmless ones lead nowhere."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: weakref.WeakKeyDictionary[torch.UntypedStorage, Source] = weakref.WeakKeyDictionary()
        self._calls: dict[int, tuple[str, tuple[Place, ...]]] = {}  # by the number of their node in autograd

    def source(self, tensors: Iterable[torch.Tensor]) -> Source | None:
        """Of the first of these that is not finite."""
        return next(iter(self._known(tensors)), None)

    def _known(self, tensors: Iterable[torch.Tensor]) -> list[Source]:
        stored = [(tensor, storage_of(tensor)) for tensor in tensors]
        return [
            self._sources[key] for tensor, key in stored if key is not None and key in self._sources and _bad(tensor)
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        inherited = self._known(tensors_in((args, kwargs)))
        node = torch._C._current_autograd_node()
        if node is None:
            self._calls.setdefault(torch.autograd._get_sequence_nr() - 1, (name, user_places()))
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
            deliberate = not is_nan and any(word in name for word in _FILLS)
            self._sources[storage] = Source(operation.strip("_"), node is not None, places, is_nan, deliberate)
        return result


def _bad(tensor: torch.Tensor) -> bool:
    with unwatched():
        return tensor.is_floating_point() and not bool(tensor.isfinite().all())


def non_finite(sides: Sides) -> Finding:
    """For a port whose first steps stop being finite, while the reference's don't."""
    port, mode = sides.port, NonFiniteMode()
    port.restart()
    for step in range(sides.comparison.settings.train.steps * port.length):
        with mode:
            port.call(step, Trial())
        if source := mode.source(port.program.model.parameters()):
            what = f"the gradient of {source.operation}" if source.backward else source.operation
            gives = "NaN" if source.is_nan else "an infinity"
            message = f"In training step {step + 1}, {what} gives {gives}. The reference stays finite."
            fix = f"Keep the input of {source.operation} in its safe range: clamp it, or add an epsilon."
            return sides.finding("non-finite", (), message, fix, where=source.places)
    message = "The port's first steps stop being finite; the reference's don't."
    return sides.finding("non-finite", (), message, "", confirmed=False, where=sides.step_lines())
