"""What a porter writes by hand: import both frameworks, build both models, run one forward pass of each.

python benchmarks/baseline.py FOLDER
"""

from __future__ import annotations

import os
import runpy
import sys
import tomllib
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch


def example(spec: dict) -> np.ndarray:
    if "file" in spec:
        return np.load(spec["file"])
    return np.random.uniform(*spec.get("range", (-1, 1)), spec["shape"]).astype(spec.get("dtype", "float32"))


def run(file: str, inputs: list, torch_side: bool) -> object:
    side = runpy.run_path(file)
    model = side["build"]()
    model = model[0] if isinstance(model, tuple) else model
    if torch_side:
        model.eval()
    return side["forward"](model, *inputs) if "forward" in side else model(*inputs)


def main() -> None:
    os.chdir(sys.argv[1])
    arrays = [example(spec) for spec in tomllib.loads(Path("port.toml").read_text())["inputs"].values()]
    run("reference.py", [tf.constant(array) for array in arrays], torch_side=False)
    tensors = [torch.from_numpy(np.moveaxis(array, 3, 1) if array.ndim == 4 else array) for array in arrays]
    with torch.no_grad():
        run("port.py", tensors, torch_side=True)


if __name__ == "__main__":
    main()
