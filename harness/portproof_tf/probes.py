"""Probe weights, regenerated from small recipes in both processes. NumPy only."""

import functools
from typing import Any, Dict, Iterator, Mapping, Sequence

import numpy as np

# Prime, so that the rows of a tiled kernel don't repeat.
POOL_SIZE = 262147
SAMPLED_CELLS = 256
_SPACING = 100003

# {"kind": "kernel" | "offset" | "scale" | "built", "spread": a kernel's standard deviation, "index": its own number}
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
    cells = pool[start : start + size]
    cells = np.concatenate([cells, pool[: min(size - cells.size, start)]])
    if recipe["kind"] == "kernel":
        cells = cells * np.float32(recipe["spread"] * 3**0.5)
    elif recipe["kind"] == "scale":
        cells = np.float32(1) + cells * np.float32(0.5)
    else:
        cells = np.copysign(np.float32(0.05), cells) + cells * np.float32(0.25)
    if size > POOL_SIZE:
        cells = np.tile(cells, size // POOL_SIZE + 1)[:size]
    return cells.reshape(shape)


class ProbeWeights(Mapping[str, np.ndarray]):
    """By name, the weights whose recipe is not "built". Each is made when looked up, to save memory."""

    def __init__(self, recipes: Mapping[str, Recipe], shapes: Mapping[str, Sequence[int]], seed: int) -> None:
        self._recipes = {name: recipe for name, recipe in recipes.items() if recipe["kind"] != "built"}
        self._shapes = shapes
        self._seed = seed

    def __getitem__(self, name: str) -> np.ndarray:
        return probe_value(self._recipes[name], self._shapes[name], self._seed)

    def __contains__(self, name: object) -> bool:
        return name in self._recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)


def sample_cells(size: int) -> np.ndarray:
    """The flat positions at which a large tensor, such as a gradient, is stored."""
    if size <= SAMPLED_CELLS:
        return np.arange(size)
    return np.sort(np.arange(SAMPLED_CELLS, dtype=np.int64) * 2654435761 % size)
