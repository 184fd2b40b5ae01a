"""[[accept]]: known differences that are still reported, and no longer fail."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from portproof.explain.catalogue import causes
from portproof.graph.place import Place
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


def unused_accepts(
    findings: Sequence[Finding], settings: Settings, folder: Path | None, ran: Sequence[str]
) -> Iterator[Finding]:
    """A warning for each entry that matches nothing, though the check that finds its cause ran."""
    if not settings.accept:
        return
    places = _entry_places(folder)
    for index, entry in enumerate(settings.accept):
        check = causes().get(entry.cause, causes()["unused-accept"]).check
        if check not in ran or any(_covered(finding, entry) for finding in findings):
            continue
        elsewhere = [name for finding in findings if finding.cause == entry.cause for name in _names(finding)]
        yield Finding(
            cause="unused-accept",
            severity="warning",
            check=check,
            message=f"The [[accept]] for {entry.cause} at {entry.at or '*'} matches no finding.",
            fix=f"Correct `at`: {entry.cause} is found at {some_of(elsewhere, 3)}."
            if elsewhere
            else "Remove the entry, so that it can't hide a later mistake.",
            confirmed=True,
            where=tuple(places[index : index + 1]),
        )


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


def _entry_places(folder: Path | None) -> list[Place]:
    if folder is None:
        return []
    file = str(folder / "port.toml")
    linecache.checkcache(file)
    lines = enumerate(linecache.getlines(file), start=1)
    return [Place(file, number) for number, line in lines if re.match(r"\s*\[\[\s*accept\s*]]", line, re.IGNORECASE)]
