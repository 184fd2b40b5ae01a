"""Probe weights, regenerated from small recipes in both processes. NumPy only."""

import functools
from typing import Any, Dict, Mapping, Sequence, Tuple

import numpy as np

from portproof_shared.lazy import Lazy

# Prime, so that the rows of a tiled kernel don't repeat.
POOL_SIZE = 262147
SAMPLED_ELEMENTS = 256
_SPACING = 100003
# How large a layer's result is meant to be. Epsilons show when it is quiet, and clipping when it is loud.
LEVELS = {"probe": 1.0, "quiet": 0.01, "loud": 6.0}

# {"kind": "kernel" | "offset" | "scale" | "built", "spread": a kernel's standard deviation, "index": its own number,
#  "power": to which a level is raised to scale it}
Recipe = Dict[str, Any]


@functools.lru_cache(maxsize=2)
def _pool(seed: int) -> np.ndarray:
    # RandomState's stream is the same in every NumPy.
    return np.random.RandomState((seed + 77) % 2**32).uniform(-1, 1, POOL_SIZE).astype(np.float32)


def probe_value(recipe: Recipe, shape: Sequence[int], seed: int) -> np.ndarray:
    """The float32 value of a recipe of any kind but "built"."""
    size = int(np.prod(shape, dtype=np.int64))
    start = recipe["index"] * _SPACING % POOL_SIZE
    pool = _pool(seed)
    elements = pool[start : start + size]
    elements = np.concatenate([elements, pool[: min(size - elements.size, start)]])
    if recipe["kind"] == "kernel":
        elements = elements * np.float32(recipe["spread"] * 3**0.5)
    elif recipe["kind"] == "scale":
        elements = np.float32(1) + elements * np.float32(0.5)
    else:
        elements = np.copysign(np.float32(0.05), elements) + elements * np.float32(0.25)
    if size > POOL_SIZE:
        elements = np.tile(elements, size // POOL_SIZE + 1)[:size]
    return elements.reshape(shape)


def probe_weights(
    recipes: Mapping[str, Recipe], shapes: Mapping[str, Sequence[int]], seed: int, which: str = "probe"
) -> Mapping[str, np.ndarray]:
    """By name, the weights whose recipe is not "built"."""
    drawn = {name: recipe for name, recipe in recipes.items() if recipe["kind"] != "built"}

    def value(name: str) -> np.ndarray:
        values, factor = probe_value(drawn[name], shapes[name], seed), LEVELS[which] ** drawn[name].get("power", 0)
        return values if factor == 1 else values * np.float32(factor)

    return Lazy(drawn, value)


def sample_elements(size: int) -> np.ndarray:
    """The flat positions at which a large tensor, such as a gradient, is stored."""
    if size <= SAMPLED_ELEMENTS:
        return np.arange(size)
    return np.sort(np.arange(SAMPLED_ELEMENTS, dtype=np.int64) * 2654435761 % size)


def _as_matrix(shape: Sequence[int]) -> Tuple[int, int]:
    return int(np.prod(shape[:-1], dtype=np.int64)), shape[-1] if shape else 1


def abridged(value: np.ndarray) -> np.ndarray:
    """Enough of a weight to tell its initialiser: whole rows or whole columns, whichever may be orthogonal."""
    matrix = value.reshape(_as_matrix(value.shape))
    kept = max(8, 2**16 // max(1, *matrix.shape))
    return np.array(matrix[:, :kept] if len(matrix) >= matrix.shape[1] else matrix[:kept])


def unabridged(part: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The part, repeated to fill the weight's shape."""
    missing = [(0, whole - size) for whole, size in zip(_as_matrix(shape), part.shape)]
    return np.pad(part, missing, "wrap").reshape(shape)
