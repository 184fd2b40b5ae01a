"""The worker's process: which interpreter, its life, and what to say when it ends badly."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import portproof_worker
from portproof.errors import UserError
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.project.spelling import locate
from portproof.sandbox import Sandbox
from portproof_shared.fingerprint import JOB, LOG, PRINTED, PROGRESS, RESULT, TRACE
from portproof_shared.surroundings import last_lines


class WorkerBug(Exception):
    """portproof's own code failed in the worker; the message is the traceback there."""


def interpreter(project: Project, options: Options) -> str:
    """--reference-python is relative to here, port.toml's to its folder. Links stay: they make a venv."""
    stated = options.reference_python or project.settings.reference.python
    if stated is None:
        return sys.executable
    path = locate(Path.cwd() if options.reference_python else project.folder, stated)
    candidates = [path, path.with_name(path.name + ".exe"), path / "bin" / "python", path / "Scripts" / "python.exe"]
    found = next((str(file) for file in candidates if file.is_file()), None)
    if found is None and "/" not in stated:
        found = shutil.which(stated)
    origin = "--reference-python" if options.reference_python else "`python` under [reference] in port.toml"
    if found is None or not os.access(found, os.X_OK):
        problem = "does not exist" if found is None else "is not executable"
        raise UserError(f"The interpreter {path} {problem}. Set {origin} to a Python that has TensorFlow.")
    return os.path.abspath(found)


def environment(python: str) -> dict[str, str]:
    variables = {"TF_CPP_MIN_LOG_LEVEL": "3", "MPLBACKEND": "Agg", **os.environ}
    variables.update(CUDA_VISIBLE_DEVICES="-1", KERAS_BACKEND="tensorflow", PYTHONHASHSEED="0")
    if python != sys.executable:
        variables.pop("PYTHONHOME", None)
        variables.pop("TF2_BEHAVIOR", None)  # importing TensorFlow 2 here sets it, and 1.15 would obey it
    if sys.platform == "linux" and sys.getfilesystemencoding() == "utf-8":
        variables["LC_ALL"] = "C.UTF-8"  # Python 3.6 would otherwise take paths for ASCII in a bare container
    if paths := variables.get("PYTHONPATH"):  # the worker runs in another directory
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return variables


class Worker:
    """Ends, with its children and its scratch folder, when it is stopped or forgotten or when we end."""

    def __init__(self, python: str, job: dict[str, Any], scratch: Path, timeout: float) -> None:
        self.scratch = scratch
        self._python = python
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._label = job["reference"]["label"]
        self._command = [python, str(Path(portproof_worker.__file__).with_name("__main__.py"))]
        try:
            self.stop = self._start(job)
        except OSError as error:
            shutil.rmtree(scratch, ignore_errors=True)
            raise UserError(f"Can't start the reference with {python}: {error.strerror}.") from error

    def _start(self, job: dict[str, Any]) -> Callable[[], Any]:
        (self.scratch / JOB).write_text(json.dumps(job))
        self._results = self.scratch
        with (self.scratch / LOG).open("wb") as log:
            self._process = subprocess.Popen(
                [*self._command, str(self.scratch)],
                cwd=job["folder"],
                env=environment(self._python),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return weakref.finalize(self, _stop, self._process, self.scratch)

    def _wait(self, seconds: float) -> int:
        return self._process.wait(seconds)

    def progress(self) -> str:
        """How far a training script has come."""
        try:
            return f"{self._label}, step {int((self._results / PROGRESS).read_text())}"
        except (OSError, ValueError):
            return f"Starting {self._label}"

    def result(self) -> dict[str, Any]:
        """Wait for the worker to finish its trace, and return what it says of it."""
        try:
            status = self._wait(max(0.0, self._deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise UserError(
                f"The reference was still running after {self._timeout:g} s, and was ended. "
                f"If it needs longer, raise --timeout; if it trains or waits when imported, guard that code "
                f'with `if __name__ == "__main__":`.{self._output()}'
            ) from None
        try:
            result = json.loads((self.scratch / RESULT).read_bytes())
        except (OSError, ValueError):
            raise UserError(self._death(status) + self._output()) from None
        if "bug" in result:
            raise WorkerBug("in the reference's worker:\n" + result["bug"])
        if "error" in result:
            raise UserError(result["error"])
        return result

    def _death(self, status: int) -> str:
        if self.scratch.is_dir() and shutil.disk_usage(self.scratch).free < 1 << 20:
            return f"Can't write the reference's trace in {self.scratch.parent}: the disk is full."
        if status >= 0:
            return f"The reference's interpreter, {self._python}, ended with status {status} before it had a trace."
        name = signal.Signals(-status).name
        advice = " That is usually a lack of memory: reduce the batch or the input size." * (name == "SIGKILL")
        return f"The reference's process was killed by {name}.{advice}"

    def _output(self) -> str:
        parts = []
        for name in (PRINTED, LOG):
            with contextlib.suppress(OSError), (self.scratch / name).open("rb") as stream:
                parts.append(last_lines(stream))
        text = "\n".join(filter(None, parts))
        return text and "\nIt printed:\n" + textwrap.indent(text, "  | ")


class GuardedWorker(Worker):
    """A training script's. It runs in the sandbox, and what it leaves is then moved to the scratch folder."""

    def _start(self, job: dict[str, Any]) -> Callable[[], Any]:
        stack = contextlib.ExitStack()
        stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
        threads = stack.enter_context(ThreadPoolExecutor(1))
        box = self._box = stack.enter_context(Sandbox())
        self._results = box.results
        (box.results / JOB).write_text(json.dumps(job))
        log = stack.enter_context((box.results / LOG).open("wb"))
        # Where the sandbox is a mirror, it redirects only the paths that are among the arguments.
        command: list[str | Path] = [*self._command, box.results, *job["reference"]["words"]]
        streams: dict[str, Any] = {"stdout": log, "stderr": log, "env": environment(self._python)}
        self._status = threads.submit(box.run, command, cwd=job["folder"], timeout=self._timeout, **streams)
        return weakref.finalize(self, stack.close)

    def _wait(self, seconds: float) -> int:
        try:
            return self._status.result()
        finally:
            for name in (name for name in (TRACE, RESULT, PRINTED, LOG) if (self._results / name).exists()):
                shutil.move(self._results / name, self.scratch / name)
            if (result := self.scratch / RESULT).exists():
                result.write_text(self._box.outside(result.read_text()))


def _stop(process: subprocess.Popen[bytes], scratch: Path) -> None:
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()
    if process.stdin is not None:
        process.stdin.close()
    shutil.rmtree(scratch, ignore_errors=True)
