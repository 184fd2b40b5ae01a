"""One run from start to end: the worker is started first and always stopped, and the process is left as it was."""

from __future__ import annotations

import gc
import linecache
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from portproof.app.scripts import Result, in_sandbox, with_its_checks
from portproof.errors import UserError
from portproof.frontends.trace.launch import Pending, start
from portproof.onnx.extra import require_onnx
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report.assemble import failed
from portproof.report.report import Report
from portproof_shared import stubs
from portproof_shared.surroundings import Surroundings

if TYPE_CHECKING:
    from portproof.app.repair.prover import Repair

# Graphs are many small objects and no garbage. By default, the collector goes through them again and again.
_SELDOM = (50_000, 20, 100)


class _ReferenceFailed(UserError):
    """The reference could not be recorded."""


def verify(project: Project, options: Options) -> Report:
    """Every check that the options ask for. What the user must mend first gives a report too."""
    try:
        return isolated(_verify, project, options)
    except UserError as error:
        return failed(project.name, str(error), "reference" if isinstance(error, _ReferenceFailed) else None)


def _verify(project: Project, options: Options, pending: Pending | None) -> Report:
    with started(project, options, pending) as pending:
        from portproof.app.repair.runs import Runs

        project, options = imported(project, options)
        return _completed(Runs(project, options, pending).report(), project, pending)


def repair(project: Project, options: Options) -> Repair:
    """Edit a draft of the port for as long as that helps. Nothing is written."""
    return isolated(_repair, project, options)


def _repair(project: Project, options: Options, pending: Pending | None) -> Repair:
    with started(project, options, pending) as pending:
        from portproof.app.repair.runs import Runs

        project, options = imported(project, options)
        done = Runs(project, options, pending).repair()
        return replace(done, draft=replace(done.draft, may_edit=None), report=_completed(done.report, project, pending))


def _completed(report: Report, project: Project, pending: Pending | None) -> Report:
    omissions = (*report.not_compared, *(pending.unchecked if pending else ()))
    return replace(report, remarks=(*report.remarks, *_remarks(project, pending)), not_compared=omissions)


def isolated(work: Callable[[Project, Options, Pending | None], Result], project: Project, options: Options) -> Result:
    """Do work that runs the port: here if that is written as functions, and in the sandbox if it is a script."""
    project = project.trusting_model_code() if options.trust_model_code else project
    options = with_its_checks(project, options)
    if not project.port.words or options.unprotected:
        return work(project, options, None)
    pending = _recording(project, options)
    assert pending is not None  # a script's reference is TensorFlow's
    return in_sandbox(work, project, options, pending)


def imported(project: Project, options: Options) -> tuple[Project, Options]:
    """An .onnx reference becomes a PyTorch one, with only the checks that it can answer. Any other is left as it is."""
    if not project.reference.onnx:
        return project, options
    with _blaming_reference():
        require_onnx(from_tensorflow=False)
        options.progress("Importing the ONNX model")
        from portproof.onnx import reference

        return reference.imported(project, options)


def _remarks(project: Project, pending: Pending | None) -> list[str]:
    """What there is to say of how the two sides were loaded."""
    remarks = list(pending.result().section("remarks") or ()) if pending else []
    for side in (project.reference, project.port):
        remarks += stubs.remarks(side.label, side.absent)
    unmatched = [pattern for pattern in project.settings.reference.depends if not project.matching([pattern])]
    return remarks + [f"`{pattern}` in `depends` matches no file." for pattern in unmatched]


def _recording(project: Project, options: Options) -> Pending | None:
    if project.port.file is not None and not project.port.file.is_file():
        advice = "" if project.port.words else " Write one that defines build(); `portproof init` scaffolds it."
        raise UserError(f"There is no {project.port.file.name} in {project.port.file.parent}.{advice}")
    if options.trace is None and project.reference.framework == "torch":
        return None
    options.progress("Recording the reference")
    with _blaming_reference():
        pending = start(project, options)
    pending.finish = _blaming_reference()(pending.finish)
    return pending


@contextmanager
def started(project: Project, options: Options, pending: Pending | None = None) -> Iterator[Pending | None]:
    """Start recording the reference, and import torch meanwhile. A PyTorch reference has no trace: None."""
    pending = pending or _recording(project, options)
    linecache.checkcache()  # in a notebook, the files may have been edited since the last run
    try:
        with _process_kept():
            _require_device(options.device)
            yield pending
    finally:
        if pending is not None:
            pending.cancel()
        Surroundings.vacate()


@contextmanager
def _blaming_reference() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise _ReferenceFailed(str(error)) from error


@contextmanager
def _process_kept() -> Iterator[None]:
    """Neither the caller nor the next folder sees what a run did to the random states and torch's defaults."""
    _import_torch()
    import numpy as np
    import torch

    python_state, numpy_state, dtype = random.getstate(), np.random.get_state(), torch.get_default_dtype()
    threads, thresholds = torch.get_num_threads(), gc.get_threshold()
    gc.set_threshold(*_SELDOM)
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
        gc.set_threshold(*thresholds)


def _require_device(name: str) -> None:
    import torch

    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError, NotImplementedError) as error:
        problem = str(error).splitlines()[0][:200]
        raise UserError(f"--device {name} can't be used here: {problem}. Leave it out to run on the CPU.") from error


def _import_torch() -> None:
    """The import makes no garbage, and looking for some takes a fifth of its time."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    # By default a waiting thread spins for long, which makes a run several times slower on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
