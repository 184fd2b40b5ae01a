"""From what the checks produced to one Report: statuses, acceptance, order and source lines."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from portproof.ir.place import Place
from portproof.report.accept import accepted_reason, partly_accepted, unused_accepts
from portproof.report.finding import CHECKS, Outcome, Severity, Status
from portproof.report.report import Report, Side

if TYPE_CHECKING:
    from portproof.project.options import Options
    from portproof.project.settings import Settings


def assemble(name: str, folder: Path | None, outcomes: list[Outcome], settings: Settings, options: Options) -> Report:
    """A check in `options.checks` of which no outcome says anything has passed."""
    whole = _merged(outcomes)
    for check in CHECKS:
        if check not in options.checks:
            whole.skipped[check] = options.left_out
    for check in settings.require:
        if check in whole.skipped:
            whole.incomplete.setdefault(check, f"port.toml requires it, but it was skipped. {whole.skipped[check]}")
    if options.partial:
        whole.incomplete.setdefault("architecture", _partial_reason(whole.next_layer))

    whole.findings = [
        replace(finding, accepted=finding.accepted or accepted_reason(finding, settings)) for finding in whole.findings
    ]
    whole.remarks += partly_accepted(whole.findings, settings)
    if not options.partial:
        ran = [check for check in CHECKS if check not in whole.skipped and check not in whole.incomplete]
        whole.findings += list(unused_accepts(whole.findings, settings, ran))
    report = _report(name, folder, whole, CHECKS, options.strict)
    return replace(report, tolerance=dict(settings.tolerance), partial=options.partial)


def assemble_audit(
    name: str, folder: Path | None, outcomes: list[Outcome], checks: Sequence[str], strict: bool = False
) -> Report:
    """The report on a training script, which has no reference and no port.toml."""
    return replace(_report(name, folder, _merged(outcomes), checks, strict), command="audit")


def failed(name: str, message: str, side: Side | None = None) -> Report:
    """The report of a run in which nothing could be checked."""
    return Report(
        name=name,
        checks=dict.fromkeys(CHECKS, "incomplete"),
        reasons=dict.fromkeys(CHECKS, message),
        problem=message,
        problem_side=side,
    )


def _partial_reason(next_layer: str | None) -> str:
    if next_layer is None:
        return "--partial never passes. No layer is left to port, so run again without it."
    return f"The port is unfinished. Next comes the reference's layer {next_layer}."


def _merged(outcomes: Iterable[Outcome]) -> Outcome:
    whole = Outcome()
    for outcome in outcomes:
        whole.findings += outcome.findings
        whole.remarks += outcome.remarks
        whole.layers += outcome.layers
        whole.losses += outcome.losses
        whole.loads += outcome.loads
        whole.samples += outcome.samples
        whole.curves |= outcome.curves
        whole.coverage |= outcome.coverage
        whole.next_layer = whole.next_layer or outcome.next_layer
        for reasons, more in ((whole.skipped, outcome.skipped), (whole.incomplete, outcome.incomplete)):
            for check, reason in more.items():
                if reason not in reasons.get(check, "") or check not in reasons:
                    reasons[check] = f"{reasons.get(check, '')} {reason}".strip()
    return whole


def _report(name: str, folder: Path | None, whole: Outcome, checks: Sequence[str], strict: bool) -> Report:
    linecache.checkcache()  # in a notebook, the files may have been edited since the last report
    folder = folder.resolve() if folder else None
    # A finding or a gap always counts, even under a check that was not listed.
    checks = list(dict.fromkeys([*checks, *(finding.check for finding in whole.findings), *whole.incomplete]))
    statuses = {check: _status(check, whole, strict) for check in checks}
    reasons = whole.skipped | whole.incomplete
    findings = sorted(
        whole.findings,
        key=lambda f: (f.accepted is not None, get_args(Severity).index(f.severity), checks.index(f.check)),
    )
    return Report(
        name=name,
        checks=statuses,
        reasons={c: reasons[c] for c in checks if c in whole.incomplete or statuses[c] == "skipped"},
        coverage=whole.coverage,
        findings=tuple(replace(finding, where=_readable(finding.where, folder)) for finding in findings),
        remarks=tuple(dict.fromkeys(whole.remarks)),
        layers=tuple(whole.layers),
        losses=tuple(whole.losses),
        curves=whole.curves,
        loads=tuple(replace(event, where=_readable(event.where, folder)) for event in whole.loads),
        samples=tuple(whole.samples),
        strict=strict,
        next_layer=whole.next_layer,
        folder=folder,
    )


def _status(check: str, whole: Outcome, strict: bool) -> Status:
    findings = [finding for finding in whole.findings if finding.check == check]
    if any(finding.fails(strict) for finding in findings):
        return "fail"
    if check in whole.incomplete:
        return "incomplete"
    if check in whole.skipped:
        return "skipped"
    # Accepting lowers a finding by one step: an error to "warn", a warning to "pass".
    warns = any(f.severity == ("warning" if f.accepted is None else "error") for f in findings)
    return "warn" if warns else "pass"


def _readable(places: Iterable[Place], folder: Path | None) -> tuple[Place, ...]:
    """The user's places first, each once, with its text and a path relative to the folder."""
    unique: dict[tuple[str, int], Place] = {}
    for place in sorted(places, key=lambda place: place.library):
        path = Path(place.file)
        if folder and path.is_absolute():
            path = next((p.relative_to(folder) for p in (path, path.resolve()) if p.is_relative_to(folder)), path)
        source = place.source or linecache.getline(place.file, place.line).rstrip()
        unique.setdefault((path.as_posix(), place.line), replace(place, file=path.as_posix(), source=source))
    return tuple(unique.values())
