"""The ledger as a report holds it, and the states and the verdict that follow from it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

EntryStatus = Literal["agrees", "differs", "unmeasured", "waived"]
Status = Literal["pass", "warn", "fail", "skipped", "incomplete"]
Verdict = Literal["pass", "fail", "error"]
Key = tuple[str, str]  # a check and a subject


@dataclass(frozen=True)
class Entry:
    """One thing that had to be compared."""

    check: str
    subject: str
    status: EntryStatus = "unmeasured"
    error: float | None = None
    limit: float | None = None
    reason: str = ""  # why it is unmeasured or waived
    warns: bool = False  # waived, but still worth a look

    @property
    def key(self) -> Key:
        return self.check, self.subject


@dataclass(frozen=True)
class Omission:
    """Something that the user's files don't ask for, or don't allow. It is listed beside the verdict."""

    check: str
    subject: str  # empty for the whole check
    reason: str  # and how to have it compared


def status_of(entries: Iterable[Entry]) -> Status:
    """Of one check, from its entries."""
    entries = list(entries)
    found = {entry.status for entry in entries}
    if "differs" in found:
        return "fail"
    if "unmeasured" in found:
        return "incomplete"
    if not entries:
        return "skipped"
    return "warn" if any(entry.warns for entry in entries) else "pass"


def verdict_of(statuses: Iterable[Status]) -> Verdict:
    found = set(statuses)
    if "fail" in found:
        return "fail"
    return "error" if "incomplete" in found or found <= {"skipped"} else "pass"
