"""Two training scripts are compared in a process of its own, in the sandbox, since the checks call the port's code.

This process starts both sides, hands the reference's trace over, and shows their progress. It imports no framework.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from portproof.errors import UserError
from portproof.frontends.trace.launch import Pending
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.project.source import Source
from portproof.report.finding import CHECKS, SCRIPT_CHECKS
from portproof.sandbox import Sandbox
from portproof_shared.surroundings import last_lines

Result = TypeVar("Result")
_START = "import sys; sys.path.append({home!r}); from portproof.app.scripts import serve; serve({folder!r})"
_JOB, _TRACE, _PROGRESS, _RESULT, _LOG = "job", "trace", "progress", "result", "log"


def with_its_checks(project: Project, options: Options) -> Options:
    """Two scripts have `data` and `loop`, where functions have `preprocessing` and `state`."""
    own = SCRIPT_CHECKS if project.port.words else CHECKS
    if options.checks in (CHECKS, own):
        return replace(options, checks=own, all_checks=own) if project.port.words else options
    for check in (check for check in options.checks if check not in own):
        kind = "functions have" if project.port.words else "two training scripts have"
        raise UserError(f"--checks: only {kind} the check `{check}`.")
    return replace(options, all_checks=own) if project.port.words else options


def in_sandbox(work: Callable[..., Result], project: Project, options: Options, pending: Pending) -> Result:
    """`work(project, options, pending)` there. It must be a module's own function, and its result must pickle."""
    with concurrent.futures.ThreadPoolExecutor(2) as threads, contextlib.ExitStack() as stack:
        stack.callback(pending.cancel)
        box = stack.enter_context(Sandbox())
        inner = replace(options, unprotected=True, progress=print)
        (box.results / _JOB).write_bytes(pickle.dumps((work, project, inner, pending.unchecked)))
        start = _START.format(home=str(Path(__file__).parents[2]), folder=str(box.results))
        log = stack.enter_context((box.results / _LOG).open("w+b"))
        command = [sys.executable, "-Pc", start, *project.port.words]
        env = {**os.environ, "PYTHONHASHSEED": "0"}  # as the reference has, so that list(set(words)) comes out alike
        port = threads.submit(
            box.run, command, cwd=project.folder, env=env, stdout=log, stderr=log, timeout=options.timeout
        )
        reference = threads.submit(_hand_over, pending, box.results)
        while concurrent.futures.wait([port], 0.1).not_done:
            stages = ["" if reference.done() else pending.progress(), _read(box.results / _PROGRESS)]
            options.progress("; ".join(filter(None, stages)) or "Starting the scripts")
            if reference.done():
                reference.result()
        if not (box.results / _RESULT).exists():
            late = isinstance(port.exception(), subprocess.TimeoutExpired)
            how = "was still running after --timeout, and was ended" if late else f"ended with status {port.result()}"
            raise UserError(f"The port's process {how}.\n{last_lines(log)}".rstrip())
        with (box.results / _RESULT).open("rb") as stream:
            unpickler = pickle.Unpickler(stream)
            unpickler.persistent_load = lambda path: path[0](box.outside(os.fsdecode(path[1])))  # type: ignore[method-assign]
            result = unpickler.load()
    if isinstance(result, BaseException):
        raise result
    return result


def _hand_over(pending: Pending, folder: Path) -> None:
    with (folder / "copy").open("wb") as stream:
        pending.result().copy_to(stream)
    (folder / "copy").rename(folder / _TRACE)


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def serve(results: str) -> None:
    """In the sandbox. Where that is a mirror, only the working directory and the arguments name the right paths."""
    import traceback

    folder, here = Path(results), Path.cwd()
    work, project, options, unchecked = pickle.loads((folder / _JOB).read_bytes())
    port = replace(Source.script(sys.argv[1:], here, "torch"), roots=project.port.roots)
    reference = replace(Source.script(project.reference.words, here, "tensorflow"), roots=project.reference.roots)
    project = replace(project, folder=here, port=port, reference=reference)
    pending = Pending(functools.partial(_awaited, folder / _TRACE, here), unchecked=unchecked)
    try:
        result = work(project, replace(options, progress=(folder / _PROGRESS).write_text), pending)
    except UserError as error:
        result = UserError(str(error))
    except Exception:
        result = RuntimeError(f"in the sandbox:\n{traceback.format_exc()}")
    with (folder / "unfinished").open("wb") as stream:
        pickler = pickle.Pickler(stream)
        pickler.persistent_id = functools.partial(_as_path, str(folder.parent))  # type: ignore[method-assign]
        pickler.dump(result)
    (folder / "unfinished").rename(folder / _RESULT)
    os._exit(0)  # the script's threads may never end


def _as_path(scratch: str, item: Any) -> Any:
    """Text that names the mirror is set aside, so that its reader can name the real files."""
    return (type(item), os.fsencode(item)) if isinstance(item, str | Path) and scratch in str(item) else None


def _awaited(file: Path, folder: Path) -> Any:
    from portproof.frontends.trace.file import Trace

    while not file.exists():
        time.sleep(0.02)
    return Trace.open(file, folder)
