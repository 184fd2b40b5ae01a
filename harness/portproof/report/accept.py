"""[[accept]]: known differences that are still reported, and no longer fail."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from portproof.explain.catalogue import causes, no_such_cause
from portproof.report.finding import Finding
from portproof.report.text import some_of

if TYPE_CHECKING:
    from portproof.project.settings import Accept, Settings


def accepted_reason(finding: Finding, settings: Settings) -> str | None:
    """The user's reason, if their entries cover every layer of the finding. One layer left over still fails."""
    entries = [entry for entry in settings.accept if _covered(finding, entry)]
    if not entries or _left_over(finding, entries):
        return None
    return " ".join(dict.fromkeys(entry.reason for entry in entries))


def partly_accepted(findings: Sequence[Finding], settings: Settings) -> Iterator[str]:
    """A remark for each finding that an entry was meant for, and covers only in part."""
    for finding in findings:
        entries = [entry for entry in settings.accept if _covered(finding, entry)]
        if entries and (rest := _left_over(finding, entries)):
            yield f"[[accept]] for {finding.cause} does not cover {some_of(rest, 3)}, so the finding stands."


def unused_accepts(findings: Sequence[Finding], settings: Settings, ran: Sequence[str]) -> Iterator[Finding]:
    """A warning for each entry that matches nothing, though the check that finds its cause ran."""
    for entry in settings.accept:
        check = causes().get(entry.cause, causes()["unused-accept"]).check
        if (check not in ran and entry.cause in causes()) or any(_covered(finding, entry) for finding in findings):
            continue
        yield Finding(
            cause="unused-accept",
            severity="warning",
            check=check,
            message=f"The [[accept]] for {entry.cause} at {entry.at or '*'} matches no finding.",
            fix=_remedy(entry, findings),
            confirmed=True,
            where=entry.where,
        )


def _remedy(entry: Accept, findings: Sequence[Finding]) -> str:
    if entry.cause not in causes():
        return no_such_cause(entry.cause)
    if elsewhere := [name for finding in findings if finding.cause == entry.cause for name in _names(finding)]:
        return f"Correct `at`: {entry.cause} is found at {some_of(elsewhere, 3)}."
    return "Remove the entry, so that it can't hide a later mistake."


def _names(finding: Finding) -> tuple[str, ...]:
    """What the port lacks has no name in the port."""
    return finding.port or finding.reference or ("",)


def _covered(finding: Finding, entry: Accept) -> list[str]:
    if entry.cause != finding.cause:
        return []
    return [name for name in _names(finding) if name == entry.at or fnmatchcase(name, entry.at or "*")]


def _left_over(finding: Finding, entries: Sequence[Accept]) -> list[str]:
    covered = {name for entry in entries for name in _covered(finding, entry)}
    return [name for name in _names(finding) if name not in covered]
