"""What an edit did, judged by the reports before and after it."""

from __future__ import annotations

from collections import Counter

from portproof.report.finding import MODEL_CHECKS, Finding
from portproof.report.report import Report


def failing(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.fails(report.strict)]


def is_open(finding: Finding, report: Report) -> bool:
    return any(_is_same(finding, other) for other in failing(report))


def is_settled(finding: Finding, report: Report) -> bool:
    left = {entry.key for entry in report.ledger if entry.status in ("differs", "unmeasured")}
    return not is_open(finding, report) and left.isdisjoint(finding.explains)


def mends(finding: Finding, before: Report, after: Report) -> bool:
    """The finding is gone, under any name, and nothing else is the worse for it."""
    if is_open(finding, after) or not _keeps_what_agreed(before, after):
        return False
    new = [each for each in failing(after) if not is_open(each, before)]
    if not new or _differing(after).isdisjoint(finding.explains):
        return _differing(after) != _differing(before) or len(failing(after)) < len(failing(before))
    # Its entries still differ, for a fault that this one hid. That one must lie elsewhere.
    is_elsewhere = all(each.reference and set(each.reference).isdisjoint(finding.reference) for each in new)
    return bool(finding.reference) and is_elsewhere and _layers_agreeing(after) > _layers_agreeing(before)


def only_moves(finding: Finding, before: Report, after: Report) -> bool:
    """Whether a new error has appeared in an earlier check, where this finding can't have hidden it."""
    stages = [check for check in before.checks if check not in MODEL_CHECKS]
    earlier = () if finding.check not in stages else (*MODEL_CHECKS, *stages[: stages.index(finding.check)])
    return any(each.check in earlier and not is_open(each, before) for each in failing(after))


def helps(before: Report, after: Report) -> bool:
    """More agrees than before, though no finding may be gone: some of its layers were mended."""
    is_known = all(is_open(each, before) for each in failing(after)) and len(failing(after)) <= len(failing(before))
    agrees_more = _differing(after) < _differing(before) or _layers_agreeing(after) > _layers_agreeing(before)
    return is_known and agrees_more and _keeps_what_agreed(before, after)


def _is_same(first: Finding, second: Finding) -> bool:
    """By the reference's names, which no edit changes."""
    shares = not (first.reference and second.reference) or not set(first.reference).isdisjoint(second.reference)
    return first.cause == second.cause and shares


def _differing(report: Report) -> set[tuple[str, str]]:
    return {entry.key for entry in report.ledger if entry.status == "differs"}


def _layers_agreeing(report: Report) -> int:
    statuses = Counter(row.status for row in report.layers)
    return -(statuses.total() - statuses["agrees"])


def _keeps_what_agreed(before: Report, after: Report) -> bool:
    """Nor may an edit put anything out of sight."""
    was = {entry.key: entry.status for entry in before.ledger}
    had_checks = {check for check, status in before.checks.items() if status != "skipped"}
    return (
        after.problem is None
        and all(after.checks.get(check, "skipped") != "skipped" for check in had_checks)
        and not any(entry.status == "differs" and was.get(entry.key) in ("agrees", "waived") for entry in after.ledger)
        and not any(e.status == "unmeasured" and was.get(e.key) in ("agrees", "differs") for e in after.ledger)
        and _count(after, "unmeasured") <= _count(before, "unmeasured")
    )


def _count(report: Report, status: str) -> int:
    return sum(entry.status == status for entry in report.ledger)
