"""Every example that `portproof explain` prints, run against the real libraries."""

import copy

import cv2
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torchvision
from PIL import Image

from portproof.explain.catalogue import Example, causes

EXAMPLES = {f"{c.name}-{n}": example for c in causes().values() for n, example in enumerate(c.examples, start=1)}
MODULES = {
    "tf": tf,
    "keras": keras,
    "tf_keras": tf_keras,
    "np": np,
    "copy": copy,
    "cv2": cv2,
    "Image": Image,
    "torch": torch,
    "nn": torch.nn,
    "F": torch.nn.functional,
    "torchvision": torchvision,
}


@pytest.fixture(autouse=True)
def _pictures(tmp_path, monkeypatch):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), dtype=np.uint8))
    picture.save(tmp_path / "picture.png")
    picture.save(tmp_path / "picture.jpg")
    monkeypatch.chdir(tmp_path)


def given(example: Example) -> dict[str, np.ndarray]:
    random = np.random.default_rng(1)
    return {
        name: random.integers(0, 3, shape) if name == "labels" else random.normal(size=shape).astype(np.float32)
        for name, shape in example.given.items()
    }


def in_torch(name: str, value: np.ndarray) -> torch.Tensor:
    axes = {4: (3, 2, 0, 1), 2: (1, 0)} if name.startswith("w") else {4: (0, 3, 1, 2)}
    return torch.tensor(value.transpose(axes.get(value.ndim, range(value.ndim))).copy())


def result(code: str, values: dict) -> np.ndarray:
    torch.manual_seed(0)
    names = MODULES | values
    exec(code, names)
    y = names["y"]
    if isinstance(y, torch.Tensor):
        y = y.detach().permute(0, 2, 3, 1) if y.ndim == 4 else y.detach()
    return np.array(
        [np.asarray(item) for item in y] if isinstance(y, list) else y.numpy() if hasattr(y, "numpy") else y
    )


def error(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape or not np.isfinite(found).all():
        return np.inf
    return np.linalg.norm(found.astype(float) - expected) / (np.linalg.norm(expected.astype(float)) or 1.0)


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_the_recipe_matches_tensorflow_and_the_mistake_does_not(example):
    expected = result(example.reference, {name: tf.constant(value) for name, value in given(example).items()})
    recipe, mistake = (
        result(code, {name: in_torch(name, value) for name, value in given(example).items()})
        for code in (example.recipe, example.mistake)
    )
    assert error(recipe, expected) < example.tolerance
    assert error(mistake, expected) > 2 * example.tolerance
