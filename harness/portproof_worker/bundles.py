"""Many small tensors, fetched as one. The time to set up a tf.function grows with the square of its outputs."""

import collections
from typing import Any, Dict, List, Tuple

import numpy as np
import tensorflow as tf

_SMALL = 2**16  # elements; a larger tensor is not worth a copy


class Bundle:
    def __init__(self) -> None:
        self.shapes: Dict[str, Tuple[int, ...]] = collections.OrderedDict()
        self._small: List[Any] = []
        self._alone: Dict[str, Any] = {}

    def add(self, name: str, tensor: Any, shape: Tuple[int, ...] = ()) -> None:
        self.shapes[name] = shape
        if tensor.dtype.base_dtype == tf.float32 and np.prod(shape) <= _SMALL:
            self._small.append(tf.reshape(tensor, [-1]))
        else:
            self._alone[name] = tensor

    def fetches(self) -> Dict[str, Any]:
        return {"alone": self._alone, "joined": [tf.concat(self._small, 0)] if self._small else []}

    def unpack(self, fetched: Dict[str, Any]) -> Dict[str, np.ndarray]:
        arrays, start = collections.OrderedDict(), 0
        for name, shape in self.shapes.items():
            if name in self._alone:
                arrays[name] = fetched["alone"][name]
            else:
                end = start + int(np.prod(shape))
                arrays[name], start = fetched["joined"][0][start:end].reshape(shape), end
        return arrays
