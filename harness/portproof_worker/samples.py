"""The uniform sample from which a random integer, shuffle, category or gamma would follow.

The port's are made from a uniform sample in the same way, so the two sides can share it, and a wrong range still shows.
"""

from typing import Any, Callable, Dict, List, Sequence

import numpy as np
import tensorflow as tf


def settings_of(kind: str, inputs: Sequence[Any]) -> List[Any]:
    """Of a random operation's inputs, all but the seeds, which don't matter where samples are shared."""
    inputs = list(inputs)
    last = {"integer": inputs[-2:], "gamma": inputs[-1:], "category": inputs[1:2]}
    return inputs[:1] + last.get(kind, [])


def _behind_integers(result: np.ndarray, shape: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (result.astype(np.float64) - low + 0.5) / (np.float64(high) - low)


def _behind_shuffle(result: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Sorting it gives the order. Equal rows may take each other's places."""
    before, after = (
        sorted(range(len(rows)), key=[row.tobytes() for row in each].__getitem__) for each in (rows, result)
    )
    places = np.empty(len(rows))
    places[before] = after
    return (places + 0.5) / max(len(rows), 1)


def _behind_categories(result: np.ndarray, logits: np.ndarray, count: np.ndarray) -> np.ndarray:
    """The middle of the chosen category's share of the range from 0 to 1."""
    shares = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True))
    shares /= shares.sum(1, keepdims=True)
    return (shares.cumsum(1) - shares / 2)[np.arange(len(result))[:, None], result.clip(0, shares.shape[1] - 1)]


def inputs_of_tap(kind: str, operation: Any) -> List[Any]:
    """NumPy has no incomplete gamma function, so TensorFlow computes that one."""
    if kind != "gamma":
        return settings_of(kind, operation.inputs)
    return [tf.math.igamma(tf.cast(list(operation.inputs)[-1], tf.float64), tf.cast(operation.outputs[0], tf.float64))]


# Each takes the result, and the inputs of its tap.
UNIFORM_BEHIND: Dict[str, Callable[..., np.ndarray]] = {
    "integer": _behind_integers,
    "shuffle": _behind_shuffle,
    "category": _behind_categories,
    "gamma": lambda result, quantile: quantile,
}
