"""Getting in the way of a TensorFlow step: its gradients, its random numbers and its compiled functions."""

import collections
import contextlib
import functools
import sys
from typing import Any, Callable, Dict, Iterator

import tensorflow as tf
from tensorflow.python.ops import gen_random_ops, gradients_impl
from tensorflow.python.util import nest

from portproof_shared.errors import UserError
from portproof_shared.training_probes import fixed_sample
from portproof_worker.notes import replaced

_RANDOM = {
    "random_uniform": "uniform",
    "random_standard_normal": "normal",
    "random_normal": "normal",
    "truncated_normal": "normal",
    "random_uniform_int": "share",
}


def call_step(side: Any, built: Any, tensors: Dict[str, Any]) -> Any:
    """`built` is whatever holds the model, the optimizer and the scheduler."""
    fixed = {"model": built.model, "optimizer": built.optimizer, "scheduler": built.scheduler}
    names = [spec["name"] for spec in side.input_specs + side.target_specs]
    return side.functions.call("step", fixed, collections.OrderedDict((name, tensors[name]) for name in names))


def only_optimizer(side: Any, held: Any) -> Any:
    """For the default step."""
    found = nest.flatten(held)
    if len(found) != 1 or not hasattr(found[0], "apply_gradients"):
        raise UserError(
            "portproof can't tell how the {} that build() in {} returns as its optimizer is applied. "
            "Add `def step(model, optimizer, ...)` there.".format(type(held).__name__, side.functions.label)
        )
    return found[0]


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """The user's tf.functions run their Python each time. Keras's own stay: a grouped convolution needs its one."""
    cls = type(tf.function(uncompiled))
    compiled = cls.__call__

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        home = getattr(function.python_function, "__module__", None) or ""
        if home.partition(".")[0] in ("keras", "tf_keras") and getattr(function, "_jit_compile", None):
            return compiled(function, *args, **kwargs)
        return function.python_function(*args, **kwargs)

    with replaced(cls, "__call__", call):
        yield


@contextlib.contextmanager
def gradients_through(change: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Each gradient that a tape or tf.gradients gives becomes `change(source, gradient)`."""
    home = getattr(gradients_impl, "gradients_util", gradients_impl)
    of_tape, of_graph = tf.GradientTape.gradient, home._GradientsHelper

    def changed(sources: Any, gradients: Any) -> Any:
        if isinstance(gradients, dict):
            return {key: changed(sources[key], inner) for key, inner in gradients.items()}
        if isinstance(gradients, (list, tuple)):
            sources = sources if isinstance(sources, (list, tuple)) else [sources]
            return [changed(*pair) for pair in zip(sources, gradients)]
        return None if gradients is None else change(sources, gradients)

    def from_tape(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        return changed(sources, of_tape(tape, target, sources, *args, **kwargs))

    def from_graph(ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        return changed(xs, of_graph(ys, xs, *args, **kwargs))

    with replaced(tf.GradientTape, "gradient", from_tape), replaced(home, "_GradientsHelper", from_graph):
        yield


@contextlib.contextmanager
def fixed_randomness() -> Iterator[None]:
    """Random operations give `fixed_sample`, and a shuffle reverses."""

    def fixed(original: Callable[..., Any], kind: str, *args: Any, **kwargs: Any) -> Any:
        own = original(*args, **kwargs)
        shape = tf.shape(own)
        padded = tf.concat([shape, [1]], 0)
        rows = tf.reshape(tf.range(padded[0]), tf.concat([padded[:1], tf.ones_like(padded[1:])], 0))
        values = fixed_sample(kind, tf.cast(rows, tf.float32))
        if kind == "share":
            ends = [kwargs[key] for key in ("minval", "maxval") if key in kwargs]
            low, high = (tf.cast(end, tf.float32) for end in ends or [each for each in args if each is not None][-2:])
            values = low + tf.floor(values * (high - low))
        result = tf.zeros_like(own) + tf.cast(values[..., 0] if own.shape.ndims else tf.reshape(values, []), own.dtype)
        result.set_shape(own.shape)
        return result

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(gen_random_ops, "random_shuffle", lambda value, *_, **__: tf.reverse(value, [0])))
        homes = ("ops.gen_random_ops", "ops.gen_stateless_random_ops", "ops.gen_stateless_random_ops_v2")
        for module in {module for name, module in list(sys.modules.items()) if name.endswith(homes)}:
            for name, function in list(vars(module).items()):
                kind = _RANDOM.get(name.replace("stateless_", "").replace("_v2", ""))
                if kind:
                    stack.enter_context(replaced(module, name, functools.partial(fixed, function, kind)))
        yield
