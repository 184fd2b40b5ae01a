"""Operations that read only shapes, or make a tensor from a few numbers. Their results stay on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule


def _shape(call: Call, position: int = 0) -> tuple[int, ...]:
    return tuple((call.values[position] if call.is_known(position) else call.tensor(position)).shape)


@rule("Shape", "VariableShape", direct=True)
def shape(call: Call) -> np.ndarray:
    return np.array(_shape(call), call["out_type"])


@rule("ShapeN", direct=True)
def shapes(call: Call) -> list[np.ndarray]:
    return [np.array(_shape(call, position), call["out_type"]) for position in range(len(call.values))]


@rule("Size", direct=True)
def size(call: Call) -> np.ndarray:
    return np.array(np.prod(_shape(call)), call["out_type"])


@rule("Rank", direct=True)
def rank(call: Call) -> np.ndarray:
    return np.array(len(_shape(call)), np.int32)


@rule("ZerosLike", "OnesLike", direct=True)
def constant_like(call: Call) -> np.ndarray:
    dtype = str(call.values[0].dtype).removeprefix("torch.")
    return np.full(_shape(call), call.operation.type == "OnesLike", dtype)


@rule("BroadcastArgs", direct=True)
def broadcast_shape(call: Call) -> np.ndarray:
    return np.array(np.broadcast_shapes(tuple(call.ints(0)), tuple(call.ints(1))), np.int32)


@rule("Fill")
def fill(call: Call) -> torch.Tensor:
    return call.tensor(1).expand(call.ints(0))


@rule("Empty")
def unfilled(call: Call) -> torch.Tensor:
    return torch.zeros(call.ints(0), dtype=call.dtype("dtype"))


@rule("Range", direct=True)
def count(call: Call) -> np.ndarray:
    """The length is computed in the range's own type, whose rounding may save an element."""
    dtype = str(call.values[0].dtype).removeprefix("torch.")
    start, limit, step = (np.array(call.plain(position), dtype) for position in range(3))
    return start + step * np.arange(np.ceil(np.abs((limit - start) / step))).astype(dtype)


@rule("LinSpace")
def evenly_spaced(call: Call) -> torch.Tensor:
    start, stop = call.tensor(0), call.tensor(1)
    return start + (stop - start) * torch.linspace(0, 1, call.integer(2), dtype=start.dtype)


@rule("InvertPermutation")
def invert_permutation(call: Call) -> torch.Tensor:
    return torch.argsort(call.tensor())


@rule("ListDiff", direct=True)
def difference(call: Call) -> list[Any]:
    values = np.array(call.ints(0), np.int32)
    kept = np.flatnonzero(~np.isin(values, call.ints(1)))
    return [values[kept], kept]
