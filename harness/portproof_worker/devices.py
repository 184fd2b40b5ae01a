"""A live model shares its process with whatever GPUs the user has, where a worker of our own sees none."""

import contextlib
import sys
from typing import Iterator

import tensorflow as tf

from portproof_worker.notes import replaced


@contextlib.contextmanager
def on_the_cpu() -> Iterator[None]:
    """On a GPU, products have 10 bits of precision by default, and Keras runs a recurrent layer as a cuDNN call."""
    with contextlib.ExitStack() as stack:
        if not tf.__version__.startswith("1."):  # graph mode gets a session without GPUs
            config = tf.config.experimental
            stack.callback(config.enable_tensor_float_32_execution, config.tensor_float_32_execution_enabled())
            config.enable_tensor_float_32_execution(False)
            stack.enter_context(tf.device("/CPU:0"))
        recurrent = sys.modules.get("keras.src.backend.tensorflow.rnn")
        if hasattr(recurrent, "_is_gpu_available"):
            stack.enter_context(replaced(recurrent, "_is_gpu_available", lambda: False))
        yield
