"""Preprocessing and model count together: what one side does in its model, the other may do before it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from portproof.report.finding import Finding
from portproof_tf.survey import STATISTICS, Survey

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

Transform = Mapping[str, Any]  # "order", "scale" and "offset", along the reference's channel axis


def model_findings(comparison: Comparison) -> list[tuple[list[Finding], Transform]]:
    """The findings so far that a different input to the port's model would undo, each with that difference."""
    first_input = next(iter(comparison.reference.input_names), None)
    return [
        ([finding], transform)
        for finding in comparison.findings
        if (transform := finding.evidence.get("input_transform")) and transform["input"] == first_input
    ]


def folded_order(comparison: Comparison, order: list[int]) -> list[tuple[list[Finding], Transform]]:
    """Whether the port loaded a first layer whose input channels are reordered to meet its preprocessing."""
    for name, expected in comparison.weights("built").items():
        built = comparison.port.built.get(name)
        if built is None or built.shape != expected.shape or built.ndim < 2 or built.shape[1] != len(order):
            continue
        built, expected = built.double(), expected.double()
        if torch.allclose(built, expected[:, order], rtol=1e-5) and not torch.allclose(built, expected, rtol=1e-5):
            own = {name, name.rpartition(".")[0]}
            findings = [f for f in comparison.findings if f.cause == "weights-differ" and set(f.port) <= own]
            return [(findings, {"order": order, "scale": [1.0], "offset": [0.0]})]
    return []


def transformed(reference: Survey, transform: Transform) -> Survey:
    """What the port's preprocess() would have to give, for its model to compute what the reference's does."""
    order, scale, offset = (np.asarray(transform[key]) for key in ("order", "scale", "offset"))

    def output(array: np.ndarray) -> np.ndarray:
        axis = -1 if array.shape[-1] == len(order) else 0
        if array.shape[axis] != len(order):
            return array
        return np.moveaxis(np.moveaxis(array, axis, -1)[..., order] * scale + offset, -1, axis)

    def draws(rows: np.ndarray) -> np.ndarray:
        overall, middles = rows[:, : len(STATISTICS)] * scale.mean(), rows[:, len(STATISTICS) :]
        overall[:, 0] += offset.mean()
        return np.hstack([overall, output(middles) if middles.size else middles])

    return Survey(
        {name: output(array) for name, array in reference.outputs.items()},
        reference.failures,
        {name: draws(rows) for name, rows in reference.draws.items()},
    )
