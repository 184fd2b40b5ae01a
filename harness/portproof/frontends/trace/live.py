"""Recording a live TensorFlow model in the caller's process, and leaving it as it was."""

from __future__ import annotations

import contextlib
import random
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from portproof.frontends.trace.file import Trace
from portproof.project.project import Project
from portproof_shared.tracefile import TraceWriter
from portproof_worker import main


def record_live(project: Project, job: dict[str, Any]) -> Trace:
    stream: Any = tempfile.TemporaryFile()  # noqa: SIM115 (the trace owns it)
    writer = TraceWriter(stream)
    with _kept(project.reference.live):
        main.record(project.reference.load(), job, writer)
    writer.finish()
    return Trace(stream, project.folder)


@contextlib.contextmanager
def _kept(model: Any) -> Iterator[None]:
    saved = [(variable, np.array(variable)) for variable in _variables(model)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _variables(thing: Any) -> list[Any]:
    if isinstance(thing, dict):
        thing = list(thing.values())
    if isinstance(thing, list | tuple):
        return [variable for part in thing for variable in _variables(part)]
    variables = () if isinstance(thing, type) else getattr(thing, "variables", ())
    return list(variables() if callable(variables) else variables)
