"""Comparing again on every save.

Each run is a new process, so nothing of the last one can touch its verdict or pile up. It is forked from a server that
has imported the libraries, which is where most of a run's time goes.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import watchfiles

from portproof.frontends.trace import cache
from portproof.report.assemble import failed
from portproof.report.finding import Finding
from portproof.report.report import Report
from portproof.report.text import place_text
from portproof_shared.fingerprint import stamp
from portproof_shared.ownership import owner

LIBRARIES = "PORTPROOF_PRELOAD"  # names the file that lists them
_WRITING = os.O_WRONLY | os.O_RDWR
_NOT_SOURCES = ("/proc/", "/sys/", "/dev/")


@dataclass(frozen=True)
class _Done:
    report: Report
    files: frozenset[str] = frozenset()  # the user's, that either side read
    libraries: tuple[str, ...] = ()  # the modules that it imported, in order


def reports(run: Callable[[], Report], name: str, folder: Path) -> Iterator[Report]:
    """One at once, and one after each change. `run` must be picklable."""
    context: Any = multiprocessing.get_context("spawn")
    files = {str(folder / each) for each in ("port.toml", "port.py", "reference.py")}
    while True:
        began = time.time_ns()
        before = _stamps(files, folder)
        done = _in_child(context, run, name, folder)
        # A file that a broken port did not get as far as is still the port's.
        files |= done.files
        if done.libraries and context.get_start_method() == "spawn" and sys.platform == "linux":
            context = _server(done.libraries)
        unchanged = {file: was for file, was in _stamps(files, folder).items() if not was or was[-1] < began}
        yield done.report
        _wait_for_change(files, folder, unchanged | before)


def _stamps(files: set[str], folder: Path) -> dict[str, list[int] | None]:
    """With the folder's other modules, since an import that failed may be waiting for one."""
    return {file: stamp(file) for file in files.union(map(str, folder.glob("*.py")))}


def _wait_for_change(files: set[str], folder: Path, stamps: dict[str, list[int] | None]) -> None:
    """Events only wake us. The stamps decide, so a save during the run counts, and so does one on a network drive."""
    parents = {parent for file in files if os.path.isdir(parent := os.path.dirname(file))}
    options: dict[str, Any] = {"step": 20, "rust_timeout": 500, "yield_on_timeout": True, "recursive": False}
    with contextlib.closing(watchfiles.watch(*parents, ignore_permission_denied=True, **options)) as events:
        while _stamps(files, folder) == stamps:
            next(events)


def _server(libraries: tuple[str, ...]) -> Any:
    from multiprocessing import forkserver

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["portproof.app.preload"])
    with tempfile.NamedTemporaryFile("w", prefix="portproof-", delete=False) as names:
        names.write("\n".join(libraries))
    # As a run has them when it imports PyTorch and the port.
    variables = {"USE_TF": "0", "GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "5000"), LIBRARIES: names.name}
    with mock.patch.dict(os.environ, variables):
        forkserver.ensure_running()
    return context


def _in_child(context: Any, run: Callable[[], Report], name: str, folder: Path) -> _Done:
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(run, folder, dict(os.environ), theirs))
    child.start()
    theirs.close()
    try:
        done: _Done = ours.recv()
    except EOFError:
        child.join()
        done = _Done(failed(name, f"The run's process ended with status {child.exitcode} before it had a report."))
    finally:
        child.kill()
        child.join()
        ours.close()
    return done


def _serve(run: Callable[[], Report], folder: Path, environment: dict[str, str], parent: Any) -> None:
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # the port's own workers start as they usually do
    read: set[str] = set()
    written: set[str] = set()

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(details[0], str | os.PathLike):
            (written if details[2] & _WRITING else read).add(os.path.abspath(details[0]))

    sys.addaudithook(hear)
    try:
        report = run()
    except KeyboardInterrupt:
        return
    manifests = [entry.manifest() for entry in cache.entries()[:8]]  # the latest used
    read.update(file for each in manifests if each.get("folder") == str(folder) for file in each["files"])
    files = [file for file in read - written if owner(file) == "user" and "__pycache__" not in file]
    watched = frozenset(file for file in files if not file.startswith((*_NOT_SOURCES, str(cache.folder()))))
    parent.send(_Done(report, watched, tuple(_libraries())))


def _libraries() -> Iterator[str]:
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if isinstance(module, type(sys)) else None
        if spec and spec.name == name and spec.has_location and owner(spec.origin) in ("library", "ours"):
            yield name


def news(before: Report | None, after: Report) -> Iterator[str]:
    """What is new, and what was mended. A finding whose check did not finish is not known to be."""
    if before is None:
        return
    old, new = _by_identity(before.findings), _by_identity(after.findings)
    for key, finding in old.items():
        if key not in new and after.checks.get(finding.check) in ("pass", "warn", "fail"):
            yield f"mended: {_title(finding)}"
    yield from (f"new: {_title(finding)}" for key, finding in new.items() if key not in old)


def _by_identity(findings: Iterable[Finding]) -> dict[tuple[str, tuple[str, ...]], Finding]:
    """Lines move, and the port's layers are renamed; the reference's stay."""
    return {(each.cause, (each.reference or each.port)[:1]): each for each in findings if each.severity != "note"}


def _title(finding: Finding) -> str:
    return finding.cause + "".join(f" at {place_text(place)}" for place in finding.where[:1])
