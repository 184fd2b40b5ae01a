"""Holding the findings and the ledger to each other. A finding explains an entry, and never overrules one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from portproof.ledger.entry import Entry, Key
from portproof.ledger.ledger import Ledger
from portproof.report.finding import Finding
from portproof.report.text import error_text, some_of

_ONLY_A_WARNING = "This is a warning; --strict makes it an error."


def reconciled(ledger: Ledger, findings: Sequence[Finding], strict: bool) -> tuple[list[Entry], list[Finding]]:
    """The entries with their waivers, and the findings with one for any difference that has none."""
    explaining: dict[Key, list[Finding]] = {}
    for finding in (each for each in findings if each.severity != "note"):
        for key in finding.explains:
            explaining.setdefault(key, []).append(finding)
    differing = {each.key for each in ledger if each.differs}
    unproven = [each for each in findings if each.fails(strict) and differing.isdisjoint(each.explains)]
    owed = {each.key: each for each in ledger}

    @functools.cache
    def final(key: Key) -> Entry:
        causes = [final(cause) for cause in sorted(owed[key].follows - {key}) if cause in owed]
        return _settled(owed[key].entry, explaining.get(key, ()), causes, strict)

    result = list(map(final, owed))
    result += [
        Entry(each.check, each.cause, reason=f"`{each.cause}` is suspected, but no measurement has shown it.")
        for each in unproven
    ]
    left = [entry for entry in result if entry.status == "differs"]
    is_told = any(each.fails(strict) for each in findings)
    return result, [*findings, *([_unexplained(left)] if left and not is_told else [])]


def _settled(entry: Entry, findings: Sequence[Finding], causes: Sequence[Entry], strict: bool) -> Entry:
    if entry.status != "differs" or any(each.fails(strict) for each in findings):
        return entry
    if unwaived := [cause for cause in causes if cause.status in ("differs", "unmeasured")]:
        if any((cause.check, cause.status) == (entry.check, "differs") for cause in unwaived):
            return entry
        reason = f"This can't agree before `{unwaived[0].check}` does."
        return replace(entry, status="unmeasured", reason=reason)
    waived = [cause for cause in causes if cause.status == "waived"]
    reasons = [*(each.accepted or _ONLY_A_WARNING for each in findings), *(cause.reason for cause in waived)]
    # Accepting lowers a finding by one step: an error to "warn", a warning to "pass".
    warns = any(each.severity == ("warning" if each.accepted is None else "error") for each in findings)
    return replace(entry, status="waived", reason=" ".join(dict.fromkeys(reasons)), warns=warns) if reasons else entry


def _unexplained(entries: Sequence[Entry]) -> Finding:
    first = entries[0]
    subjects = some_of([entry.subject for entry in entries if entry.check == first.check], 2)
    message = f"The two sides differ by {error_text(first.error)}, and no known cause fits: {subjects}."
    return Finding("unexplained", "error", first.check, message, explains=tuple(entry.key for entry in entries))
