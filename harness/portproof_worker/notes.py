"""Writes on each operation, as it is made, what a graph doesn't keep: its layer, its line, its custom gradient."""

import contextlib
import json
import sys
from types import FrameType
from typing import Any, Callable, Dict, Iterator, List, Optional

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.framework import function, ops
from tensorflow.python.ops import ctc_ops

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
        self._in_whole = False  # among the parts of something that is noted as one operation

    @contextlib.contextmanager
    def taking(self) -> Iterator[Callable[[], None]]:
        """Yields a function that stops early."""
        method = "_create_op_internal" if hasattr(tf.Graph, "_create_op_internal") else "create_op"
        create = getattr(tf.Graph, method)

        def create_and_note(graph: Any, *args: Any, **kwargs: Any) -> Any:
            operation = create(graph, *args, **kwargs)
            if operation.type != "Const" and not taps.adding() and not self._in_whole:
                self._annotate(operation)
            return operation

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(tf.Graph, method, create_and_note))
            if hasattr(ctc_ops, "ctc_loss_and_grad"):
                stack.enter_context(replaced(ctc_ops, "ctc_loss_and_grad", self._as_one(ctc_ops.ctc_loss_and_grad)))
            yield stack.close

    def _as_one(self, ctc: Callable[..., Any]) -> Callable[..., Any]:
        """TensorFlow still runs its loops for a dense CTC loss. What the twin sees is their inputs and their result."""

        def marked(logits: Any, labels: Any, label_length: Any, logit_length: Any, **more: Any) -> Any:
            if tf.executing_eagerly() or self._in_whole:
                return ctc(logits, labels, label_length, logit_length, **more)
            with replaced(self, "_in_whole", True):
                loss, gradient = ctc(logits, labels, label_length, logit_length, **more)
                loss = tf.identity_n([loss, logits, labels, label_length, logit_length])[0]
            loss.op.stands_for = "DenseCTCLoss"
            self._annotate(loss.op, results=1)
            return loss, gradient

        return marked

    def _annotate(self, operation: Any, **given: Any) -> None:
        note = dict(self._read_stack(sys._getframe(2)), **given)
        taps.follow(operation)
        if operation.type in LOOPS or operation.type == "Enter":
            # Taps must fire in the order of the iterations.
            operation._set_attr("parallel_iterations", AttrValue(i=1))
        elif operation.type == "LoopCond" and operation._get_control_flow_context() is not None:
            # A gradient adds more entries to TensorFlow 1's loop, and the first of them to run decides.
            operation._get_control_flow_context()._parallel_iterations = 1
        if operation.graph._gradient_override_map.get(operation.type) and _is_users_gradient(operation):
            self._add_backward(operation, note)
        if hasattr(operation, "stands_for"):
            note["stands_for"] = operation.stands_for
        nested = operation.graph is not self.top or operation._get_control_flow_context() is not None
        if nested and not self._in_backward and taps.is_wanted(operation):
            note.update(taps.add(operation).note)
        # A Defun is named after its operations, and two of one name must have the same attributes too.
        if "tap" in note or not isinstance(operation.graph, function._FuncGraph):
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

    def _add_backward(self, operation: Any, note: Dict[str, Any]) -> None:
        """Spell the operation's gradient out beside it. Nothing reads these operations, so they never run."""
        if self._in_backward:
            return
        graph = operation.graph
        overrides, graph._gradient_override_map = graph._gradient_override_map, {}
        self._in_backward = True
        try:
            upstream = [tf.identity(output) if output.dtype.is_floating else None for output in operation.outputs]
            results = ops.get_gradient_function(operation)(operation, *upstream)
            results = results if isinstance(results, (list, tuple)) else [results]
            dense = [None if result is None else tf.identity(tf.convert_to_tensor(result)) for result in results]
            note["backward"] = {"upstream": _names(upstream), "results": _names(dense)}
        except Exception:
            # The operation's usual gradient would be wrong, so to the twin it is an unknown one.
            operation.stands_for = operation.type + "WithCustomGradient"
        finally:
            self._in_backward = False
            graph._gradient_override_map = overrides


def _names(tensors: List[Any]) -> List[Optional[str]]:
    return [None if tensor is None else tensor.op.name for tensor in tensors]


def _is_users_gradient(operation: Any) -> bool:
    """The frameworks' own custom gradients, such as swish's, only save memory."""
    frame: Optional[FrameType] = sys._getframe()
    while operation.type == "IdentityN" and frame is not None:
        if frame.f_code.co_name == "_graph_mode_decorator":
            wrapped = frame.f_locals["f"]
            package = (getattr(wrapped, "__module__", None) or "").partition(".")[0]
            return package not in _FRAMEWORKS or "pass_through" in getattr(wrapped, "__name__", "")
        frame = frame.f_back
    return True
