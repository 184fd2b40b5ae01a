"""What differs between the TensorFlows and Kerases that the worker runs on."""

import functools
import sys
from typing import Any, Optional

import tensorflow as tf

tf1 = getattr(tf.compat, "v1", tf)


def keras_package(thing: Any) -> Optional[Any]:
    """The Keras whose layer `thing` is, if it is one."""
    cls: Any = type(thing)
    return _package_of(cls)


@functools.lru_cache(maxsize=256)
def _package_of(cls: type) -> Optional[Any]:
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if base.__name__ == "Layer" and package in ("keras", "tf_keras"):
            return sys.modules[package]
        if base.__name__ == "Layer" and package in ("tensorflow", "tensorflow_core"):
            return tf.keras
    return None


def framework_name(layers: Any) -> str:
    """Such as "Keras 3.16" if one of the layers is Keras's, else "TensorFlow 1.15"."""
    package = next(filter(None, map(keras_package, layers)), None)
    name, version = ("Keras", getattr(package, "__version__", "2")) if package else ("TensorFlow", tf.__version__)
    return "{} {}".format(name, ".".join(version.split(".")[:2]))


def is_frameworks(thing: Any) -> bool:
    """Whether TensorFlow or Keras defines this class or function."""
    return thing.__module__.partition(".")[0] in ("keras", "tf_keras", "tensorflow", "tensorflow_core")
