"""Records references with real TensorFlow, and measures how well their twins agree with it."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from portproof.frontends.trace.file import Trace
from portproof.frontends.trace.launch import start
from portproof.frontends.twin.reference import TracedReference
from portproof.ir.reference import Observation
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report.finding import CHECKS
from portproof_shared.calling import Functions
from portproof_shared.probes import sample_elements
from portproof_shared.surroundings import Surroundings
from portproof_shared.tracefile import TraceWriter


def spec(name: str, *shape: int, dtype: str = "float32", span: Sequence[float] | None = None) -> dict[str, Any]:
    return {"name": name, "shape": list(shape), "dtype": dtype, "range": span, "file": None}


def record(
    build: Callable[[], Any],
    inputs: Sequence[dict[str, Any]] = (),
    targets: Sequence[dict[str, Any]] = (),
    checks: Sequence[str] = CHECKS,
    **functions: Callable[..., Any],
) -> TracedReference:
    """In this process, so eagerly."""
    from portproof_worker import capture
    from portproof_worker.opening import open_side

    table = Functions("reference.py", Surroundings(os.getcwd(), "reference.py"), by_position=not inputs)
    table.table.update(functions, build=build)
    job = {"folder": os.getcwd(), "inputs": inputs, "targets": targets, "checks": checks, "seed": 0, "checkpoint": None}
    stream = io.BytesIO()
    writer = TraceWriter(stream)
    capture.record(open_side(table, job), job, writer)
    writer.finish()
    return TracedReference(Trace(stream, Path.cwd()))


def record_folder(folder: Path, python: str | None = None) -> TracedReference:
    """In a worker of its own."""
    checks = ("architecture", "weights", "forward", "losses", "gradients")
    pending = start(Project.from_folder(folder), Options(checks=checks, reference_python=python, cache=False))
    return TracedReference(pending.result())


class Replaying:
    """Marks that hand the twin what TensorFlow drew."""

    def __init__(self, observation: Observation) -> None:
        self.observation = observation
        self.operations: list[tuple[str, str, Any]] = []
        self.stored: list[str] = []

    def at(self, operation: str, layer: str, place: Any) -> None:
        self.operations.append((operation, layer, place))

    def draw(self, key: str, kind: str, shape: Sequence[int]) -> torch.Tensor:
        drawn = torch.from_numpy(self.observation.draws[key])
        assert list(drawn.shape) == list(shape)
        return drawn

    def opaque(self, key: str, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        self.stored.append(key)
        return torch.from_numpy(self.observation.opaque[key])


def run_twin(
    reference: TracedReference, name: Any = "eval", which: Any = "probe", double: bool = False
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor], dict[str, torch.Tensor], Replaying]:
    """The outputs, the updates, the weights that it ran with, and its marks."""

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).double() if double and array.dtype.kind == "f" else torch.from_numpy(array)

    weights = {
        key: tensor(reference.value(key, which)).requires_grad_(weight.trainable and name == "losses")
        for key, weight in reference.weights.items()
    }
    marks = Replaying(reference.observed(name, which))
    inputs = {key: tensor(value) for key, value in reference.batch(name).items()}
    return *reference.run(name, inputs, weights, marks), weights, marks


def _error(got: torch.Tensor, wanted: np.ndarray, floor: float = 1e-30) -> float:
    if tuple(got.shape) != wanted.shape:
        return float("inf")
    got, wanted = got.detach().numpy().astype(np.complex128), wanted.astype(np.complex128)
    return float(np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), floor))


def twin_errors(reference: TracedReference, opaque: bool = True) -> dict[str, float]:
    """Against TensorFlow, for every output, update and gradient of every observation."""
    errors = {}
    for name, which in [("eval", "built")] + [(name, "probe") for name in reference.passes]:
        outputs, updated, weights, marks = run_twin(reference, name, which)
        seen = marks.observation
        assert opaque or not marks.stored, marks.stored
        assert list(outputs) == list(seen.outputs) and set(updated) == set(seen.updated)
        errors.update({f"{name} {which} {key}": _error(outputs[key], seen.outputs[key]) for key in outputs})
        errors.update({f"{name} update {key}": _error(updated[key], seen.updated[key]) for key in updated})
        if name == "losses" and seen.gradients:
            outputs["total"].backward()
            # A gradient that is zero in theory is rounding in both.
            floor = 1e-2 * max(np.linalg.norm(gradient) for gradient in seen.gradients.values())
            for key, weight in weights.items():
                got = torch.zeros_like(weight) if weight.grad is None else weight.grad
                elements = got.reshape(-1)[sample_elements(got.numel())]
                errors[f"gradient {key}"] = _error(elements, seen.gradients.get(key, np.zeros(len(elements))), floor)
    return errors


def assert_faithful(reference: TracedReference, limit: float = 1e-4, opaque: bool = False) -> None:
    assert not reference.failed and not reference.gradient_failure, (reference.failed, reference.gradient_failure)
    wrong = {key: error for key, error in twin_errors(reference, opaque).items() if not error <= limit}
    assert not wrong, wrong
