"""Writes on each operation, as it is made, what a graph doesn't keep: its layer, its line, its custom gradient."""

import contextlib
import json
import sys
from types import FrameType
from typing import Any, Callable, Dict, Iterator, List, Optional

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.framework import ops

from portproof_shared.operations import LOOPS
from portproof_shared.ownership import owner
from portproof_worker import taps
from portproof_worker.naming import is_layer
from portproof_worker.places import place_of

# Kept as an attribute, so that it follows the operation into the function library.
NOTE = "_portproof"
_FRAMEWORKS = ("tensorflow", "tensorflow_core", "keras", "tf_keras")


@contextlib.contextmanager
def replaced(holder: Any, attribute: str, value: Any) -> Iterator[None]:
    """Set an attribute of a class for a while."""
    own = vars(holder).get(attribute)
    setattr(holder, attribute, value)
    try:
        yield
    finally:
        if own is None:
            delattr(holder, attribute)
        else:
            setattr(holder, attribute, own)


class Notes:
    """Annotates the operations made while `taking()`, and keeps the outermost layers that made them."""

    def __init__(self) -> None:
        self.top: Any = None
        self.layers: Dict[int, Any] = {}
        self._in_backward = False

    @contextlib.contextmanager
    def taking(self) -> Iterator[Callable[[], None]]:
        """Yields a function that stops early."""
        method = "_create_op_internal" if hasattr(tf.Graph, "_create_op_internal") else "create_op"
        create = getattr(tf.Graph, method)

        def create_and_note(graph: Any, *args: Any, **kwargs: Any) -> Any:
            operation = create(graph, *args, **kwargs)
            if operation.type != "Const" and not taps.adding():
                self._annotate(operation)
            return operation

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(tf.Graph, method, create_and_note))
            yield stack.close

    def _annotate(self, operation: Any) -> None:
        note = self._read_stack(sys._getframe(2))
        taps.follow(operation)
        if operation.type in LOOPS or operation.type == "Enter":
            # Taps must fire in the order of the iterations.
            operation._set_attr("parallel_iterations", AttrValue(i=1))
        elif operation.type == "LoopCond" and operation._get_control_flow_context() is not None:
            # A gradient adds more entries to TensorFlow 1's loop, and the first of them to run decides.
            operation._get_control_flow_context()._parallel_iterations = 1
        nested = operation.graph is not self.top or operation._get_control_flow_context() is not None
        if nested and not self._in_backward and taps.is_wanted(operation):
            note.update(taps.add(operation).note)
        if operation.graph._gradient_override_map.get(operation.type) and _is_users_gradient(operation):
            note["backward"] = self._add_backward(operation)
        operation._set_attr(NOTE, AttrValue(s=json.dumps(note).encode()))

    def _read_stack(self, frame: Optional[FrameType]) -> Dict[str, Any]:
        note: Dict[str, Any] = {}
        outermost = None
        while frame is not None:
            code = frame.f_code
            if code.co_name == "__call__" and is_layer(frame.f_locals.get("self")):
                outermost = frame.f_locals["self"]
                note.setdefault("layer", id(outermost))
            whose = owner(code.co_filename)
            if whose == "ours" and code.co_name in ("_trace", "_warm_up"):
                break
            place = None if "place" in note else place_of(frame)
            if place:
                note["place"] = place
            frame = frame.f_back
        if outermost is not None:
            self.layers[id(outermost)] = outermost
        return note

    def _add_backward(self, operation: Any) -> Optional[Dict[str, Any]]:
        """Spell the operation's gradient out beside it. Nothing reads these operations, so they never run."""
        if self._in_backward:
            return None
        graph = operation.graph
        overrides, graph._gradient_override_map = graph._gradient_override_map, {}
        self._in_backward = True
        try:
            upstream = [tf.identity(output) if output.dtype.is_floating else None for output in operation.outputs]
            results = ops.get_gradient_function(operation)(operation, *upstream)
            results = results if isinstance(results, (list, tuple)) else [results]
            dense = [None if result is None else tf.identity(tf.convert_to_tensor(result)) for result in results]
        except Exception:  # a broken gradient is reported when TensorFlow is asked for it
            return None
        finally:
            self._in_backward = False
            graph._gradient_override_map = overrides
        return {"upstream": _names(upstream), "results": _names(dense)}


def _names(tensors: List[Any]) -> List[Optional[str]]:
    return [None if tensor is None else tensor.op.name for tensor in tensors]


def _is_users_gradient(operation: Any) -> bool:
    """The frameworks' own custom gradients, such as swish's, only save memory."""
    frame: Optional[FrameType] = sys._getframe()
    while operation.type == "IdentityN" and frame is not None:
        if frame.f_code.co_name == "_graph_mode_decorator":
            function = frame.f_locals["f"]
            package = (getattr(function, "__module__", None) or "").partition(".")[0]
            return package not in _FRAMEWORKS or "pass_through" in getattr(function, "__name__", "")
        frame = frame.f_back
    return True
