"""Copies out what the twin can't compute: random samples and the results of unknown operations.

The insides of loops, conditions and nested functions can't be fetched, so a tap is a Python callback in the graph.
"""

import collections
import itertools
import weakref
from typing import Any, Dict, List, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

from portproof_shared.operations import DRAWS, KNOWN
from portproof_worker.samples import UNIFORM_BEHIND, inputs_of_tap
from portproof_worker.versions import tf1

Tap = NamedTuple("Tap", [("note", Dict[str, Any]), ("done", Any)])

# Module-wide, because a user's tf.function keeps its taps from one pass to the next.
_log: Dict[str, List[Dict[int, np.ndarray]]] = collections.defaultdict(list)
_serial = itertools.count()
_by_graph: Any = weakref.WeakKeyDictionary()
_under_way: List[Any] = []
_NEVER = ("Placeholder", "VarHandleOp", "VariableV2", "VarIsInitializedOp", "StatelessRandomGet", "Ref")


def _is_numeric(tensor: Any) -> bool:
    dtype = tensor.dtype.base_dtype
    return dtype.is_floating or dtype.is_complex or dtype in (tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.bool)


def is_wanted(operation: Any) -> bool:
    kind = getattr(operation, "stands_for", operation.type)
    if (kind in KNOWN and kind not in DRAWS) or kind.startswith(_NEVER):
        return False
    in_xla = getattr(control_flow_util, "GraphOrParentsInXlaContext", lambda graph: False)
    return any(map(_is_numeric, operation.outputs)) and not in_xla(operation.graph)


def adding() -> bool:
    return bool(_under_way)


def add(operation: Any) -> Tap:
    key = "{}@{}".format(operation.name, next(_serial))
    tensors = [tensor for tensor in operation.outputs if _is_numeric(tensor)]
    positions = [tensor.value_index for tensor in tensors]
    kind = DRAWS.get(operation.type, "")
    behind = UNIFORM_BEHIND.get(kind)

    def keep(*values: np.ndarray) -> bool:
        results = [np.array(behind(*map(np.asarray, values)), np.float32)] if behind else values
        _log[key].append({position: np.array(value) for position, value in zip(positions, results)})
        return True

    _under_way.append(operation)
    try:
        tensors += inputs_of_tap(kind, operation) if behind else []
        done = getattr(tf, "numpy_function", tf1.py_func)(keep, tensors, tf.bool)
    finally:
        _under_way.pop()
    _by_graph.setdefault(operation.graph, {})[operation.name] = done.op.name
    return Tap({"tap": key, "tapped": positions}, done)


def follow(operation: Any) -> None:
    """Make an operation wait for its inputs' taps, which TensorFlow 1 would otherwise prune."""
    tapped = _by_graph.get(operation.graph)
    for tensor in operation.inputs if tapped else ():
        if tensor.op.name in tapped:
            operation._add_control_input(operation.graph.get_operation_by_name(tapped[tensor.op.name]))


def drain() -> Dict[str, List[Dict[int, np.ndarray]]]:
    """By tap, the outputs of each execution since the last call."""
    taken = dict(_log)
    _log.clear()
    return taken
