"""The lists that loops read and fill: TensorList, and TensorFlow 1's TensorArray."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule

# A TensorArray's operations are put in order by passing this along.
_FLOW = np.zeros((), np.float32)


@dataclass(frozen=True)
class TensorList:
    """An item that was never set is None, and reads as zeros."""

    items: tuple[Any, ...] = ()
    element_shape: Any = None

    def with_item(self, index: int, item: Any) -> TensorList:
        items = self.items + (None,) * (index + 1 - len(self.items))
        return replace(self, items=(*items[:index], item, *items[index + 1 :]))

    def read(self, call: Call, indices: Any, dtype: str) -> list[torch.Tensor]:
        items = [self.items[index] for index in indices]
        if any(item is None for item in items):
            shape = next((item.shape for item in self.items if item is not None), self.element_shape)
            zeros = torch.zeros(tuple(shape), dtype=call.dtype(dtype))
            items = [zeros if item is None else item for item in items]
        return [call.as_tensor(item) for item in items]

    def item(self, call: Call, index: int, dtype: str) -> Any:
        """Unlike `read`, leaves a known value on the host."""
        return self.read(call, [index], dtype)[0] if self.items[index] is None else self.items[index]


@dataclass
class TensorArray:
    content: TensorList = field(default_factory=TensorList)


def _rows(call: Call, position: int) -> tuple[Any, ...]:
    value = call.values[position]
    return tuple(map(np.asarray, value)) if call.is_known(position) else call.tensor(position).unbind()


def _scattered(content: TensorList, indices: list[int], rows: tuple[Any, ...]) -> TensorList:
    for index, row in zip(indices, rows, strict=True):
        content = content.with_item(index, row)
    return content


@rule("TensorListReserve", direct=True)
def reserve(call: Call) -> TensorList:
    return TensorList((None,) * call.integer(1), call.plain(0))


@rule("EmptyTensorList", direct=True)
def empty(call: Call) -> TensorList:
    return TensorList((), call.plain(0))


@rule("TensorListFromTensor", direct=True)
def from_tensor(call: Call) -> TensorList:
    return TensorList(_rows(call, 0))


@rule("TensorListScatter", "TensorListScatterV2", direct=True)
def from_rows(call: Call) -> TensorList:
    size = max(call.integer(3), 0) if len(call.values) > 3 else 0
    return _scattered(TensorList((None,) * size), call.ints(1), _rows(call, 0))


@rule("TensorListScatterIntoExistingList", direct=True)
def set_items(call: Call) -> TensorList:
    return _scattered(call.values[0], call.ints(2), _rows(call, 1))


@rule("TensorListGetItem", direct=True)
def get_item(call: Call) -> Any:
    return call.values[0].item(call, call.integer(1), "element_dtype")


@rule("TensorListSetItem", direct=True)
def set_item(call: Call) -> TensorList:
    return call.values[0].with_item(call.integer(1), call.values[2])


@rule("TensorListPushBack", direct=True)
def push(call: Call) -> TensorList:
    return call.values[0].with_item(len(call.values[0].items), call.values[1])


@rule("TensorListPopBack", direct=True)
def pop(call: Call) -> list[Any]:
    content = call.values[0]
    return [replace(content, items=content.items[:-1]), content.item(call, -1, "element_dtype")]


@rule("TensorListResize", direct=True)
def resize_list(call: Call) -> TensorList:
    size = call.integer(1)
    return replace(call.values[0], items=(call.values[0].items + (None,) * size)[:size])


@rule("TensorListLength", direct=True)
def length(call: Call) -> np.ndarray:
    return np.array(len(call.values[0].items), np.int32)


@rule("TensorListStack", "TensorListGather", direct=True)
def stack_list(call: Call) -> torch.Tensor:
    content = call.values[0]
    indices = call.ints(1) if call.operation.type == "TensorListGather" else range(len(content.items))
    return torch.stack(content.read(call, indices, "element_dtype"))


@rule("TensorListConcatV2", direct=True)
def concatenate_list(call: Call) -> list[Any]:
    return _concatenated(call, call.values[0], "element_dtype")


def _concatenated(call: Call, content: TensorList, dtype: str) -> list[Any]:
    items = content.read(call, range(len(content.items)), dtype)
    return [torch.cat(items), np.array([len(item) for item in items], np.int64)]


@rule("TensorArrayV3", direct=True)
def new_array(call: Call) -> list[Any]:
    return [TensorArray(TensorList((None,) * call.integer(0), call["element_shape"])), _FLOW]


@rule("TensorArrayWriteV3", direct=True)
def write(call: Call) -> np.ndarray:
    array = call.values[0]
    array.content = array.content.with_item(call.integer(1), call.values[2])
    return _FLOW


@rule("TensorArrayScatterV3", direct=True)
def write_rows(call: Call) -> np.ndarray:
    array = call.values[0]
    array.content = _scattered(array.content, call.ints(1), _rows(call, 2))
    return _FLOW


@rule("TensorArrayReadV3", direct=True)
def read(call: Call) -> Any:
    return call.values[0].content.item(call, call.integer(1), "dtype")


@rule("TensorArrayGatherV3", direct=True)
def read_rows(call: Call) -> torch.Tensor:
    return torch.stack(call.values[0].content.read(call, call.ints(1), "dtype"))


@rule("TensorArrayConcatV3", direct=True)
def concatenate_array(call: Call) -> list[Any]:
    return _concatenated(call, call.values[0].content, "dtype")


@rule("TensorArraySizeV3", direct=True)
def array_size(call: Call) -> np.ndarray:
    return np.array(len(call.values[0].content.items), np.int32)
