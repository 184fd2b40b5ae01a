"""From the ledger and the findings to one Report: statuses, acceptance, order and source lines."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from portproof.ir.place import Place
from portproof.ledger.entry import Entry, Omission, Status, status_of
from portproof.ledger.ledger import NOT_REACHED, Ledger, Obligation
from portproof.report.accept import accepted_reason, partly_accepted, unused_accepts
from portproof.report.finding import CHECKS, Outcome, Severity
from portproof.report.reconcile import reconciled
from portproof.report.report import Report, Side
from portproof_shared.ownership import short_name

if TYPE_CHECKING:
    from portproof.project.options import Options
    from portproof.project.settings import Settings

_MOST_REASONS = 3  # for one check; the ledger has them all


def assemble(
    name: str, folder: Path | None, ledger: Ledger, outcomes: list[Outcome], settings: Settings, options: Options
) -> Report:
    whole = _merged(outcomes, ledger)
    for check in options.all_checks:
        if check not in options.checks and not ledger.of(check):
            ledger.skip(check, "", options.left_out)
    skipped = {each.check: each.reason for each in ledger.omissions if not ledger.of(each.check)}
    for check in settings.require:
        if check in skipped:
            ledger.leave(check, f"port.toml requires it, but it was skipped. {skipped[check]}")
    if options.partial:
        ledger.owe("architecture", "the whole port").leave(_partial_reason(whole.next_layer))

    whole.findings = [replace(finding, accepted=accepted_reason(finding, settings)) for finding in whole.findings]
    whole.remarks += partly_accepted(whole.findings, settings)
    if not options.partial:
        settled = [check for check in options.checks if _is_settled(ledger.of(check))]
        for unused in list(unused_accepts(whole.findings, settings, settled)):
            whole.observed(ledger.owe(unused.check, "each [[accept]] matches a finding"), [unused])
    report = _report(name, folder, ledger, whole, options.all_checks, options.strict)
    return replace(
        report, tolerance=dict(settings.tolerance), partial=options.partial, inference=settings.port.inference
    )


def assemble_audit(
    name: str, folder: Path | None, ledger: Ledger, outcome: Outcome, checks: Sequence[str], strict: bool = False
) -> Report:
    """The report on a training script, which has no reference and no port.toml."""
    return replace(_report(name, folder, ledger, _merged([outcome], ledger), checks, strict), command="audit")


def failed(name: str, message: str, side: Side | None = None) -> Report:
    """The report of a run in which nothing could be checked."""
    return Report(
        name=name,
        checks=dict.fromkeys(CHECKS, "incomplete"),
        reasons=dict.fromkeys(CHECKS, message),
        ledger=tuple(Entry(check, "the whole check", reason=message) for check in CHECKS),
        problem=message,
        problem_side=side,
    )


def _partial_reason(next_layer: str | None) -> str:
    if next_layer is None:
        return "--partial never passes. No layer is left to port, so run again without it."
    return f"The port is unfinished. Next comes the reference's layer {next_layer}."


def _is_settled(obligations: Sequence[Obligation]) -> bool:
    return bool(obligations) and all(each.agrees or each.differs for each in obligations)


def _merged(outcomes: Iterable[Outcome], ledger: Ledger) -> Outcome:
    """Without the findings on differences that were since measured jointly with others."""
    whole, replaced = Outcome(), ledger.replaced
    for outcome in outcomes:
        whole.findings += [each for each in outcome.findings if not each.explains or set(each.explains) - replaced]
        whole.remarks += outcome.remarks
        whole.layers += outcome.layers
        whole.losses += outcome.losses
        whole.loads += outcome.loads
        whole.samples += outcome.samples
        whole.curves |= outcome.curves
        whole.rates |= outcome.rates
        whole.coverage |= outcome.coverage
        whole.next_layer = whole.next_layer or outcome.next_layer
    return whole


def _report(
    name: str, folder: Path | None, ledger: Ledger, whole: Outcome, checks: Sequence[str], strict: bool
) -> Report:
    linecache.checkcache()  # in a notebook, the files may have been edited since the last report
    folder = folder.resolve() if folder else None
    for check in set(checks) - {each.check for each in ledger.omissions}:
        if not ledger.of(check):
            ledger.leave(check, NOT_REACHED)
    entries, explained = reconciled(ledger, whole.findings, strict)
    # An entry always counts, even under a check that was not asked for.
    checks = list(dict.fromkeys([*checks, *(each.check for each in entries), *(each.check for each in explained)]))
    entries.sort(key=lambda entry: checks.index(entry.check))
    statuses = {check: status_of(entry for entry in entries if entry.check == check) for check in checks}
    omissions = tuple(dict.fromkeys(ledger.omissions))
    findings = sorted(
        explained,
        key=lambda f: (f.accepted is not None, get_args(Severity).index(f.severity), checks.index(f.check)),
    )
    return Report(
        name=name,
        checks=statuses,
        reasons={check: why for check in checks if (why := _reasons(check, statuses[check], entries, omissions))},
        ledger=tuple(entries),
        not_compared=omissions,
        coverage=whole.coverage,
        findings=tuple(
            replace(each, where=readable(each.where, folder), reference_where=readable(each.reference_where, folder))
            for each in findings
        ),
        remarks=tuple(dict.fromkeys(whole.remarks)),
        layers=tuple(whole.layers),
        losses=tuple(whole.losses),
        curves=whole.curves,
        rates=whole.rates,
        loads=tuple(replace(event, where=readable(event.where, folder)) for event in whole.loads),
        samples=tuple(whole.samples),
        strict=strict,
        next_layer=whole.next_layer,
        folder=folder,
    )


def _reasons(check: str, status: Status, entries: Iterable[Entry], omissions: Iterable[Omission]) -> str:
    left = omissions if status == "skipped" else [entry for entry in entries if entry.status == "unmeasured"]
    reasons = list(dict.fromkeys(each.reason for each in left if each.check == check))
    return " ".join([reason for reason in reasons if reason != NOT_REACHED][:_MOST_REASONS] or reasons)


def readable(places: Iterable[Place], folder: Path | None) -> tuple[Place, ...]:
    """The user's places first, each once, with its text and a path relative to the folder."""
    unique: dict[tuple[str, int], Place] = {}
    for place in sorted(places, key=lambda place: place.library):
        path = Path(place.file)
        if folder and path.is_absolute():
            path = next((p.relative_to(folder) for p in (path, path.resolve()) if p.is_relative_to(folder)), path)
            path = Path(short_name(str(path), str(folder)))
        source = place.source or linecache.getline(place.file, place.line).rstrip()
        unique.setdefault((path.as_posix(), place.line), replace(place, file=path.as_posix(), source=source))
    return tuple(unique.values())
