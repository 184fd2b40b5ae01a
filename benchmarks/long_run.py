"""What a pass promises: a port that passes trains as the reference does.

Each pair is compared, and then both sides take real steps from the same weights on the same batches. The yardstick is
how far the reference drifts from itself when its first weights are moved by rounding.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

import portproof

BATCH, CLASSES, NUDGES = 16, 4, 3
ROUNDING = 2.0**-23
FLOOR = 1e-6  # a few roundings of a float32 loss, which a run that does not drift stays below


class TensorFlowAdamW(torch.optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            count = group["updates"] = group.get("updates", 0) + 1
            group["eps"] = group.setdefault("epsilon", group["eps"]) / (1 - group["betas"][1] ** count) ** 0.5
        return super().step(closure)


def convolutional():
    """Batch norm, Nesterov momentum, and a clipped joint norm."""
    stack = [layers.Conv2D(8, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    stack += [layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)]
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8, 1e-3, 0.01), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES),
    )  # fmt: skip
    theirs = keras.optimizers.SGD(0.05, 0.9, nesterov=True, global_clipnorm=1.0)
    return (8, 8, 3), stack, theirs, (model, torch.optim.SGD(model.parameters(), 0.05, 0.9, nesterov=True), None), 1.0


def warmed_up():
    """Layer norm, and AdamW under a warm-up and a cosine."""
    stack = [layers.Dense(32, "gelu"), layers.LayerNormalization(), layers.Dense(CLASSES)]
    model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.LayerNorm(32, 1e-3), nn.Linear(32, CLASSES))
    rate = keras.optimizers.schedules.CosineDecay(0.0, 270, warmup_target=0.01, warmup_steps=30)
    ours = TensorFlowAdamW(model.parameters(), 0.01, eps=1e-7, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        ours, lambda n: n / 30 if n < 30 else (1 + math.cos(math.pi * min((n - 30) / 270, 1))) / 2
    )
    return (12,), stack, keras.optimizers.AdamW(rate, 0.1), (model, ours, scheduler), None


def stepwise():
    """Adagrad, with a rate that halves every hundred steps."""
    stack = [layers.Dense(24, "tanh"), layers.Dense(24, "relu"), layers.Dense(CLASSES)]
    model = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, CLASSES))
    rate = keras.optimizers.schedules.ExponentialDecay(0.2, 100, 0.5, staircase=True)
    ours = torch.optim.Adagrad(model.parameters(), 0.2, initial_accumulator_value=0.1, eps=1e-7)
    return (
        (12,),
        stack,
        keras.optimizers.Adagrad(rate),
        (model, ours, torch.optim.lr_scheduler.StepLR(ours, 100, 0.5)),
        None,
    )


def run(make, steps: int) -> bool:
    keras.utils.set_random_seed(0)
    shape, stack, theirs, built, limit = make()
    reference = keras.Sequential([keras.Input(shape), *stack])
    reference.compile(theirs, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)

    def losses(model, x, y):
        return F.cross_entropy(model(x), y)

    def step(model, optimizer, scheduler, x, y):
        optimizer.zero_grad()
        loss = losses(model, x, y)
        loss.backward()
        if limit:
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        if scheduler:
            scheduler.step()
        return loss.item()

    port = ModuleType("port")
    vars(port).update(build=lambda: make()[3], losses=losses, step=step)
    labels = {"shape": [BATCH], "dtype": "int64", "range": [0, CLASSES]}
    settings = {"inputs": {"x": {"shape": [BATCH, *shape]}}, "targets": {"y": labels}, "train": {"total_steps": steps}}
    report = portproof.compare(reference, port, settings=settings)
    random = np.random.default_rng(0)
    inputs = random.normal(size=(steps, BATCH, *shape)).astype(np.float32)
    features = inputs.reshape(steps, BATCH, -1, shape[-1]).mean(axis=2)
    targets = (features @ random.normal(size=(shape[-1], CLASSES))).argmax(axis=-1)
    with tempfile.TemporaryDirectory() as folder:
        if not report or not portproof.export(reference, Path(folder, "w.pt"), port=make()[3][0], inputs=inputs[0]):
            print(report)
            return False
        built[0].load_state_dict(torch.load(Path(folder, "w.pt")))

    if not theirs.built:
        theirs.build(reference.trainable_variables)
    first = [(variable, variable.numpy()) for variable in (*reference.weights, *theirs.variables)]

    def trained(nudge: float) -> np.ndarray:
        for variable, value in first:
            variable.assign(value)
        for variable in reference.trainable_variables:
            variable.assign(variable * (1 + nudge * random.choice([-1, 1], variable.shape)).astype(np.float32))
        seen = []
        for x, y in zip(inputs, targets, strict=True):
            reference.reset_metrics()
            seen.append(reference.train_on_batch(x, y))
        return np.array(seen, dtype=float)

    exact = trained(0.0)
    batches = zip(torch.tensor(inputs).movedim(-1, 2), torch.tensor(targets), strict=True)
    ours = np.array([step(*built, x, y) for x, y in batches])
    gap, *drifts = (np.abs(each - exact)[-20:].mean() for each in (ours, *(trained(ROUNDING) for _ in range(NUDGES))))
    print(f"| {make.__name__} | {exact[:20].mean():.3f} | {exact[-20:].mean():.3f} | {gap:.1e} | {max(drifts):.1e} |")
    return bool(gap <= max(*drifts, FLOOR))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    print("| pair | first loss | last loss | port against reference | reference against itself |\n|" + " --- |" * 5)
    held = [run(make, steps) for make in (convolutional, warmed_up, stepwise)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
