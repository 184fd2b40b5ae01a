"""Lets ordinary eager code be traced, and be left as it was found."""

import contextlib
import inspect
import sys
from typing import Any, Callable, Dict, Iterable, Iterator, List

import tensorflow as tf
from tensorflow.python.framework import tensor_util

from portproof_shared.ownership import owner
from portproof_worker.notes import replaced
from portproof_worker.versions import keras_package

_RECURRENT_MODULES = [package + ".layers.rnn.gru_lstm_utils" for package in ("tf_keras.src", "keras.src", "keras")]


@contextlib.contextmanager
def without_gpu_twins() -> Iterator[None]:
    """At each call of an LSTM or a GRU, Keras 2 also traces its cuDNN form, which takes most of the time."""
    with contextlib.ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, _RECURRENT_MODULES)):
            stack.enter_context(replaced(module, "function_register", lambda *args, **kwargs: None))
        yield


@contextlib.contextmanager
def sizes_as_numbers(symbolic: type) -> Iterator[None]:
    """Eager code unpacks tf.shape(x), counts up to it and tests it. All sizes are known here, so that can work."""

    def known(convert: Callable[[Any], Any]) -> Callable[..., Any]:
        def method(tensor: Any) -> Any:
            value = getattr(tensor_util, "try_evaluate_constant", tf.get_static_value)(tensor)
            if value is None:
                raise TypeError("Python can't read a value that depends on the inputs or the weights.")
            return convert(value)

        return method

    methods = {
        "__bool__": known(bool),
        "__float__": known(float),
        "__index__": known(lambda value: value.__index__()),
        "__int__": known(int),
        "__len__": lambda tensor: tensor.shape[0],
        "_disallow_iteration": lambda tensor: None,
        "numpy": known(lambda value: value[()]),
    }
    with contextlib.ExitStack() as stack:
        for name, method in methods.items():
            stack.enter_context(replaced(symbolic, name, method))
        yield


@contextlib.contextmanager
def with_autograph(table: Dict[str, Any], model: Any, layers: Iterable[Any]) -> Iterator[Any]:
    """The user's `if` and `while` on tensors become part of the graph. Yields the model to call."""
    from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
    from tensorflow.python.autograph.impl import api

    def converted(function: Any) -> Any:
        return api.tf_convert(function, ControlStatusCtx(Status.ENABLED), user_requested=True)

    with contextlib.ExitStack() as stack:
        stack.callback(table.update, dict(table))
        table.update({name: converted(table[name]) for name in ("forward", "losses") if name in table})
        # AutoGraph stops at Keras's own __call__, so each class is converted by itself.
        for cls in {type(layer) for layer in layers}:
            for method in ("call", "__call__"):
                code = getattr(getattr(cls, method, None), "__code__", None)
                if code is not None and owner(code.co_filename) == "user":
                    stack.enter_context(replaced(cls, method, converted(getattr(cls, method))))
        yield converted(model) if inspect.isfunction(model) else model


@contextlib.contextmanager
def attributes_kept(layers: Iterable[Any]) -> Iterator[None]:
    """Take back the tensors that a call leaves on `self`. A traced one would break every later call."""
    before = [(vars(layer), dict(vars(layer))) for layer in layers]
    try:
        yield
    finally:
        for attributes, earlier in before:
            for name, value in list(attributes.items()):
                if isinstance(value, tf.Tensor) and value is not earlier.get(name):
                    del attributes[name]
                    attributes.update({name: earlier[name]} if name in earlier else {})


@contextlib.contextmanager
def in_training_mode(model: Any, layers: Iterable[Any]) -> Iterator[None]:
    """For code that has no `training` to pass on: each outermost call of a Keras layer gets it, as from `fit`."""
    running: List[Any] = []

    def telling(call: Callable[..., Any]) -> Callable[..., Any]:
        def told(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if not running and (layer is model or kwargs.get("training") is None):
                kwargs["training"] = True
            running.append(layer)
            try:
                return call(layer, *args, **kwargs)
            finally:
                running.pop()

        return told

    with contextlib.ExitStack() as stack:
        for package in set(filter(None, map(keras_package, layers))):
            base = package.layers.Layer
            stack.enter_context(replaced(base, "__call__", telling(base.__call__)))
        yield
