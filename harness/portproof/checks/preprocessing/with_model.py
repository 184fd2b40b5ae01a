"""Preprocessing and model count together: what one side does in its model, the other may do before it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from portproof.checks.comparison import Comparison
from portproof.checks.passes import Passes
from portproof.report.finding import Finding
from portproof_shared.survey import STATISTICS, Survey

Transform = Mapping[str, Any]  # "order", "scale" and "offset", along the reference's channel axis
Withdrawal = tuple[list[Finding], Transform]  # findings that another input to the port's model would undo


def model_transform(comparison: Comparison) -> Transform | None:
    """What would have to be done to the first input for the port's model to compute what the reference's does."""
    first_input = next(iter(comparison.reference.input_names), None)
    for diagnosis in comparison.passes.align("eval").alignment.diagnoses if comparison.settings.time is None else ():
        if (transform := diagnosis.evidence.get("input_transform")) and transform["input"] == first_input:
            return transform
    return None


def feed(comparison: Comparison, transform: Transform) -> None:
    """From here on, the port's model is given what it needs, and not what the reference's takes."""
    name, before = transform["input"], comparison.passes
    comparison.passes = Passes(before.reference, before.port, before.settings, before.seed, comparison.diagnostician)
    comparison.passes.axes = before.axes
    comparison.input_transform = transform
    comparison.passes.feed = lambda batch: {**batch, name: _applied(transform, batch[name], first_axis=1)}


def folded_order(comparison: Comparison, order: list[int]) -> Withdrawal | None:
    """Whether the port loaded a first layer whose input channels are reordered to meet its preprocessing."""
    mapping, recordings = comparison.mapping, comparison.passes.recordings
    for name, built in comparison.port.built.items():
        if built.ndim < 2 or built.shape[1] != len(order) or not mapping.of_port(name):
            continue
        built, expected = built.float(), mapping.value(name, lambda other: recordings.weight(other, "built")).float()
        if torch.allclose(built, expected[:, order], rtol=1e-5) and not torch.allclose(built, expected, rtol=1e-5):
            own = {name, name.rpartition(".")[0]}
            findings = [f for f in comparison.findings if f.cause == "weights-differ" and set(f.port) <= own]
            return findings, {"order": order, "scale": [1.0], "offset": [0.0]}
    return None


def _applied(transform: Transform, array: np.ndarray, first_axis: int = 0) -> np.ndarray:
    """The channels are last, or else on `first_axis`."""
    order, scale, offset = (np.asarray(transform[key]) for key in ("order", "scale", "offset"))
    axis = next((axis for axis in (-1, first_axis) if array.ndim > axis and array.shape[axis] == len(order)), None)
    if axis is not None:
        return np.moveaxis(np.moveaxis(array, axis, -1)[..., order] * scale + offset, -1, axis)
    # The port's model may have its channels on any axis, but a change that treats them alike needs none.
    is_alike = (np.diff(order) > 0).all() and np.allclose(scale, scale[0]) and np.allclose(offset, offset[0])
    return array * scale[0] + offset[0] if is_alike else array


def transformed(reference: Survey, transform: Transform) -> Survey:
    """What the port's preprocess() would have to give, for its model to compute what the reference's does."""
    scale, offset = np.asarray(transform["scale"]), np.asarray(transform["offset"])

    def draws(rows: np.ndarray) -> np.ndarray:
        overall, middles = rows[:, : len(STATISTICS)] * scale.mean(), rows[:, len(STATISTICS) :]
        overall[:, 0] += offset.mean()
        return np.hstack([overall, _applied(transform, middles) if middles.size else middles])

    return Survey(
        {name: _applied(transform, array) for name, array in reference.outputs.items()},
        reference.failures,
        {name: draws(rows) for name, rows in reference.draws.items()},
    )
