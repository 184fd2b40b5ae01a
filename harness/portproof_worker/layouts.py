"""Runs channels-first references on the CPU, where most of TensorFlow's windows take only channels last."""

import functools
import inspect
from typing import Any, Callable, Dict, List

import tensorflow as tf
from tensorflow.python.ops import array_ops, gen_array_ops, gen_nn_ops, nn, nn_ops

_LAST = {"NCHW": "NHWC", "NCDHW": "NDHWC", b"NCHW": "NHWC", b"NCDHW": "NDHWC"}
_WINDOWS = ["avg_pool", "avg_pool3d", "max_pool", "max_pool3d", "depth_to_space", "space_to_depth"]
_CONVOLUTIONS = ["conv2d", "conv2d_backprop_input", "conv3d", "conv3d_backprop_input_v2", "depthwise_conv2d_native"]
# TensorFlow 2 runs these in either layout.
_IN_VERSION_1 = ["bias_add", "_fused_batch_norm", "fused_batch_norm", "fused_batch_norm_v2", "fused_batch_norm_v3"]
_IMAGES = ("input", "value", "x", "out_backprop")


@functools.lru_cache(maxsize=None)
def allow_channels_first() -> None:
    """From now on, such an operation is run channels last between two transposes."""
    for name in _WINDOWS + _CONVOLUTIONS + (_IN_VERSION_1 if tf.__version__.startswith("1.") else []):
        original = getattr(gen_nn_ops, name, None) or getattr(gen_array_ops, name, None)
        if original is None:
            continue
        replacement = _transposing(original)
        for module in (gen_nn_ops, gen_array_ops, nn_ops, array_ops, nn, tf.nn):
            if vars(module).get(name) is original:
                setattr(module, name, replacement)


def _transposing(operation: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(operation)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(value, (str, bytes)) and value in _LAST for value in (*args, kwargs.get("data_format"))):
            return operation(*args, **kwargs)
        given = dict(inspect.signature(operation).bind(*args, **kwargs).arguments)
        rank = next(tf.convert_to_tensor(given[name]).shape.ndims for name in _IMAGES if name in given)
        result = operation(**_channels_last(given, [0, *range(2, rank), 1]))
        back = [0, rank - 1, *range(1, rank - 1)]
        if isinstance(result, tuple):  # a fused norm's statistics follow its result
            return type(result)(tf.transpose(result[0], back), *result[1:])
        return tf.transpose(result, back)

    return call


def _channels_last(given: Dict[str, Any], order: List[int]) -> Dict[str, Any]:
    moved = dict(given, data_format=_LAST[given["data_format"]])
    for name, value in given.items():
        if name in _IMAGES:
            moved[name] = tf.transpose(value, order)
        elif name == "input_sizes":
            moved[name] = tf.stack([value[axis] for axis in order])
        elif name in ("ksize", "strides", "dilations") and value is not None:
            moved[name] = [value[axis] for axis in order]
        elif name == "explicit_paddings" and value:
            moved[name] = [value[2 * axis + side] for axis in order for side in (0, 1)]
    return moved
