"""Tells weights that were loaded (from a file, a checkpoint, an array) from those that an initialiser made."""

import contextlib
from typing import Any, Dict, Iterator, Optional, Sequence, Set

import numpy as np

from portproof_shared.probes import sample_elements


def is_random(operation_type: str) -> bool:
    return "Random" in operation_type or "TruncatedNormal" in operation_type


def is_plain(value: np.ndarray) -> bool:
    """Zeros, ones, an identity, a forget bias: what an initialiser makes without drawing."""
    return len(np.unique(value.flat[sample_elements(value.size)])) <= 2


def numpy_state() -> Any:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2]


def _first_elements(tensor: Any) -> Optional[bytes]:
    if not hasattr(tensor, "_numpy") or not tensor.dtype.is_floating or not tensor._shape_tuple():
        return None
    return tensor._numpy().flat[:4].tobytes()


class Origins:
    """Follows random values through eager operations into the variables that hold them."""

    def __init__(self) -> None:
        self._drawn: Set[int] = set()
        self._writes: Dict[int, int] = {}
        self._drawn_elements: Set[bytes] = set()
        self._numpy_drew = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        from tensorflow.python.framework import op_callbacks

        before = numpy_state()
        op_callbacks.add_op_callback(self._see)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(self._see)
            self._numpy_drew = self._numpy_drew or numpy_state() != before

    def came_from_outside(self, variable: Any) -> bool:
        """True of plain values too, which only their neighbours can tell from an initialiser's."""
        handle = variable.handle._id
        writes = self._writes.get(handle, 0)
        # A first value may be a draw of NumPy's, which can't be followed.
        return handle not in self._drawn and writes > (1 if self._numpy_drew else 0)

    def was_overwritten(self, variable: Any) -> bool:
        return self._writes.get(variable.handle._id, 0) > 1

    def _see(
        self, kind: Any, inputs: Sequence[Any], attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is not None:
            return
        kind = kind.decode() if isinstance(kind, bytes) else kind
        sources = [getattr(getattr(tensor, "handle", tensor), "_id", None) for tensor in inputs]
        # No callback sees a variable being read, or its value passing through NumPy; its elements give it away.
        for tensor, source in zip(inputs, sources):
            if source is not None and source not in self._drawn and _first_elements(tensor) in self._drawn_elements:
                self._drawn.add(source)
        if kind == "AssignVariableOp" and sources[0] is not None:
            self._writes[sources[0]] = self._writes.get(sources[0], 0) + 1
            if sources[1] in self._drawn:
                self._drawn.add(sources[0])
                self._drawn_elements.add(_first_elements(inputs[1]) or b"")
            else:
                self._drawn.discard(sources[0])
        elif is_random(kind) or not self._drawn.isdisjoint(sources):
            self._drawn.update(output._id for output in outputs or () if hasattr(output, "_id"))
