"""What a rule is given: one operation's inputs and attributes, in whichever form the rule wants them.

A value is a NumPy array if it is known without the inputs and the weights, else a tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from portproof.errors import UserError
from portproof.frontends.twin.stored import Operation, as_written
from portproof.observe.record.marks import primitive_listener

_DTYPES = {
    "bool": torch.bool,
    "int8": torch.int8,
    "uint8": torch.uint8,
    "int16": torch.int16,
    "int32": torch.int32,
}


class Unsupported(UserError):
    """The twin can't compute an operation. Raised by a rule, it is an error only if no result was stored."""

    def __init__(self, operation: Operation, what: str = "") -> None:
        layer = f" in {operation.layer}" if operation.layer else ""
        place = f" ({operation.place.file}:{operation.place.line})" if operation.place else ""
        super().__init__(
            f"portproof can't follow the reference's {operation.type} operation{layer}{place}{what and ': ' + what}. "
            "Compare the parts before and after it, by returning them from forward()."
        )


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For constants, and for a look at the values that decides how an operation is best spelt."""
    token = primitive_listener.set(None)
    try:
        with _disable_current_modes():
            yield
    finally:
        primitive_listener.reset(token)


@dataclass(frozen=True)
class Unknown:
    """The result of an operation that the twin lacks; an error only if something computes with it."""

    operation: Operation


@dataclass(frozen=True)
class Call:
    operation: Operation
    values: Sequence[Any]
    real: torch.dtype  # what stands for every float: float32, or float64 when the whole twin runs in it
    used: Container[Any]
    is_folded: bool = False  # constants alone, which keep their float64: 1e-307 is no zero there

    def __getitem__(self, attribute: str) -> Any:
        return self.operation.attrs[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.operation.attrs.get(attribute, default)

    def uses(self, output: int) -> bool:
        return (self.operation.name, output) in self.used

    def as_tensor(self, value: Any) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        if isinstance(value, Unknown) or value is None:
            raise Unsupported(value.operation if value else self.operation)
        if value.dtype == np.float32 and self.real == torch.float64:
            value = np.array(as_written(value)) if value.ndim == 0 else value.astype(np.float64)
        tensor = torch.from_numpy(value)
        return tensor.to(self.real) if tensor.is_floating_point() and not self.is_folded else tensor

    def tensor(self, position: int = 0) -> torch.Tensor:
        return self.as_tensor(self.values[position])

    def tensors(self, positions: slice = slice(None)) -> list[torch.Tensor]:
        return [self.as_tensor(value) for value in self.values[positions]]

    def is_known(self, position: int) -> bool:
        return isinstance(self.values[position], np.ndarray)

    def operand(self, position: int) -> Any:
        """A Python number where it is a known scalar, as a port would write it."""
        value = self.values[position]
        return as_written(value) if self.is_known(position) and value.ndim == 0 else self.tensor(position)

    def operands(self) -> tuple[Any, Any]:
        """Both sides of a binary operation, at least one of them a tensor."""
        right = self.operand(1)
        return (self.operand(0) if isinstance(right, torch.Tensor) else self.tensor(0)), right

    def plain(self, position: int) -> Any:
        """A shape, an axis or a count, as Python numbers nested in lists."""
        return (self.values[position] if self.is_known(position) else self.tensor(position)).tolist()

    def ints(self, position: int) -> list[int]:
        return np.reshape(self.plain(position), -1).astype(int).tolist()

    def integer(self, position: int) -> int:
        return self.ints(position)[0]

    def dtype(self, attribute: str) -> torch.dtype:
        name = self[attribute]
        if name == "float64" and self.is_folded:
            return torch.float64
        if name in ("float16", "bfloat16", "float32", "float64"):
            return self.real
        if name in ("complex64", "complex128"):
            return torch.complex128 if self.real == torch.float64 else torch.complex64
        return _DTYPES.get(name, torch.int64)

    def channels_first(self, x: torch.Tensor) -> torch.Tensor:
        return x if self._is_channels_first() else x.permute(0, -1, *range(1, x.ndim - 1))

    def as_given(self, y: torch.Tensor) -> torch.Tensor:
        """A channels-first result, back in the operation's own layout."""
        return y if self._is_channels_first() else y.permute(0, *range(2, y.ndim), 1)

    def spatial(self, per_axis: Sequence[Any]) -> list[Any]:
        """Of a list with an entry for each axis, those of the spatial axes."""
        return list(per_axis[2:] if self._is_channels_first() else per_axis[1:-1])

    def _is_channels_first(self) -> bool:
        return self.get("data_format", "").startswith(("NC", "CHANNELS_FIRST"))
