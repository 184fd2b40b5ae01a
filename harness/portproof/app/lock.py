"""Writing a lock after a pass, and gating against one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from portproof.app.scripts import with_its_checks
from portproof.app.session import verify
from portproof.atomic import refuse_foreign, replacing
from portproof.errors import UserError
from portproof.frontends.trace import lock
from portproof.frontends.trace.job import make_job, relative
from portproof.frontends.trace.launch import start
from portproof.frontends.trace.stored import open_stored
from portproof.ledger.entry import Omission
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report.report import Report
from portproof_shared.fingerprint import digest

SMALL = 1_000_000  # bytes; a whole trace is kept if it compresses to this


@dataclass(frozen=True)
class Written:
    report: Report  # of the full run
    size: int = 0  # 0 if nothing was written
    not_held: tuple[Omission, ...] = ()


def write_lock(project: Project, options: Options) -> Written:
    path = project.folder / lock.NAME
    refuse_foreign(path, "a lock", lock.START)
    if not (report := verify(project, options)):
        return Written(report)
    options.progress("Writing the lock")
    with replacing(path) as draft:
        for content, is_whole in _candidates(project, options):
            draft.write_bytes(content)
            # Whatever is left out, the port that has just passed must pass again.
            if again := report if is_whole else verify(project, replace(options, trace=draft)):
                break
    lost = [each for each in again.not_compared if each not in report.not_compared]
    return Written(report, len(content), tuple(lost))


def _candidates(project: Project, options: Options) -> Iterator[tuple[bytes, bool]]:
    """The most useful first. The last is always whole."""
    if project.reference.framework == "torch":  # it needs no TensorFlow, so the gate runs it
        job = make_job(project, options)
        files = {
            relative(file, project.folder): digest(file) for file in (job["reference"]["file"], *job["files"]) if file
        }
        yield lock.packed({"made_from": {"settings": job["settings"], "files": files}}, iter(())), True
        return
    trace = start(project, with_its_checks(project, options)).result()
    if trace.size < 8 * SMALL and len(whole := lock.locked(trace, lock.Thrift())) <= SMALL:
        yield whole, True
    if project.settings.time is None:  # a spiking port is compared on the trained weights alone
        yield lock.locked(trace, lock.Thrift(weights=True, random_samples=True)), False
        yield lock.locked(trace, lock.Thrift(weights=True)), False
    yield lock.locked(trace, lock.Thrift()), True


def verify_locked(project: Project, options: Options) -> Report:
    path = Path(project.folder, lock.NAME)
    if open_stored(path, project, make_job(project, options)).section("model") is not None:
        return verify(project, replace(options, trace=path))
    if project.reference.framework != "torch":
        raise UserError(f"{lock.NAME} is of a PyTorch reference, which the gate runs. Check its files out too.")
    return verify(project, options)
