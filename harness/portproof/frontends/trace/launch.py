"""Getting the reference's trace: from a file, from the cache, from a worker or from a live model.

Nothing here imports torch, and the worker starts before NumPy is imported, so that the imports overlap.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from portproof.errors import UserError
from portproof.frontends.trace import cache, process
from portproof.frontends.trace.job import make_job, require_files
from portproof.ledger.entry import Omission
from portproof.project.options import Options
from portproof.project.project import Project
from portproof_shared.fingerprint import TRACE

if TYPE_CHECKING:
    from portproof.frontends.trace.file import Trace


@dataclass
class Pending:
    """A trace on its way."""

    finish: Callable[[], Trace]
    cancel: Callable[[], Any] = lambda: None  # harmless once the result is in
    cached: bool = False
    unchecked: tuple[Omission, ...] = ()
    progress: Callable[[], str] = str
    _trace: Trace | None = None

    def result(self) -> Trace:
        if self._trace is None:
            try:
                self._trace = self.finish()
            finally:
                self.cancel()
        return self._trace


def start(project: Project, options: Options, summary: bool = False, freeze: bool = False) -> Pending:
    """Returns at once. With `summary` or `freeze`, the trace holds only that section."""
    job = make_job(project, options) | {"summary": summary, "freeze": freeze}
    if options.trace is not None:
        from portproof.frontends.trace import lock
        from portproof.frontends.trace.stored import open_stored, unchecked

        stored = open_stored(options.trace, project, job)
        return Pending(
            lambda: stored, unchecked=unchecked(stored.section("made_from"), project) + lock.omissions(stored)
        )
    require_files(project, job)
    if project.reference.live is not None:
        from portproof.frontends.trace.live import record_live

        return Pending(lambda: record_live(project, job))
    python = process.interpreter(project, options)
    # Live inputs are in files of no lasting name.
    if not options.cache or project.scratch is not None:
        return _record(project, job, python, options, None)
    cache.limit()  # refuses a wrong setting now, not after the recording
    environment = process.environment(python)
    # A trace for every check serves any of them.
    own, full = (
        cache.key(job | {"checks": checks}, python, environment) for checks in (job["checks"], list(options.all_checks))
    )
    for key in dict.fromkeys((own, full)):
        for entry in cache.fresh_entries(key, environment):
            if pending := _open_entry(entry, project):
                return pending
    return _record(project, job, python, options, own)


def _open_entry(entry: cache.CacheEntry, project: Project) -> Pending | None:
    from portproof.frontends.trace.file import Trace

    try:
        trace = Trace.open(entry.trace, project.folder)
    except UserError:
        entry.remove()
        return None
    return Pending(lambda: trace, cached=True)


def _record(project: Project, job: dict[str, Any], python: str, options: Options, key: str | None) -> Pending:
    kind = process.GuardedWorker if project.reference.words and not options.unprotected else process.Worker
    worker = kind(python, job, cache.new_scratch(cached=key is not None), options.timeout)

    def finish() -> Trace:
        from portproof.frontends.trace.file import Trace

        result = worker.result()
        # Moved before it is opened: Windows renames no folder that holds an open file.
        entry = cache.take(key, worker.scratch) if key is not None and result["settled"] else None
        trace = Trace.open(entry.trace if entry else worker.scratch / TRACE, project.folder)
        if entry and trace.failures():  # a failure may be a passing one, such as a download's
            entry.remove()
        elif entry:
            cache.publish(
                entry, {"folder": str(project.folder), "reference": project.reference.label} | result["manifest"]
            )
        return trace

    return Pending(finish, worker.stop, progress=worker.progress)
