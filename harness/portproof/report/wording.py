"""What every view says of a report, so that they all say the same."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from portproof.ir.place import Place
from portproof.report.finding import Finding, LayerRow
from portproof.report.report import Report
from portproof.report.text import as_line, counted, error_text, is_finite, some_of

# A run of agreeing layers shorter than this is not worth a fold.
_SHORTEST_FOLD = 4


def verdict_label(report: Report) -> str:
    return "INCOMPLETE" if report.verdict == "error" and report.problem is None else report.verdict.upper()


def headline(report: Report) -> str:
    """The sentence beside the verdict."""
    if report.problem is not None:
        return "nothing could be checked"
    tally = Counter("accepted difference" if f.accepted is not None else f.severity for f in report.findings)
    kinds = ("error", "warning", "accepted difference", "note")
    parts = [counted(tally[kind], kind) for kind in kinds if tally[kind]]
    statuses = Counter(report.checks.values())
    if report.partial and report.next_layer:
        so_far = "unfinished" if report.verdict == "fail" else "matches up to here"
        parts.append(f"{so_far}; next comes {as_line(report.next_layer)}")
    elif statuses["incomplete"]:
        parts.append(f"{counted(statuses['incomplete'], 'check')} incomplete")
    elif report.verdict == "error":
        parts.append("every check was skipped")
    elif report.verdict == "pass":
        parts.insert(0, f"{counted(statuses['pass'] + statuses['warn'], 'check')} passed")
    return ", ".join(parts)


def conditions(report: Report) -> str:
    """What moved the bar that the verdict was held to."""
    parts = [f"[tolerance] {check} = {value:g}" for check, value in report.tolerance.items()]
    return ", ".join(
        parts + ["--strict"] * report.strict + ["inference = true (evaluation mode only)"] * report.inference
    )


def coverage_text(report: Report) -> str:
    total, paired = report.coverage.get("reference_weights"), report.coverage.get("paired_weights")
    return "" if not total or paired is None else f"{paired:,} of {counted(total, 'reference weight')} paired"


def losses_caption(report: Report) -> str:
    if not report.losses or all(report.checks.get(check) != "fail" for check in ("architecture", "forward")):
        return ""
    return "The networks differ, so the port's loss terms are given the reference's outputs."


def left_out(report: Report) -> dict[str, str]:
    """By reason, the parts of checks that were not compared."""
    parts: dict[str, list[str]] = {}
    for each in report.not_compared:
        if each.subject and report.checks.get(each.check) != "skipped":
            parts.setdefault(each.reason, []).append(f"{each.check} ({each.subject})")
    return {reason: some_of(subjects, 2) for reason, subjects in parts.items()}


def reasons_by_text(report: Report) -> dict[tuple[str, str], list[str]]:
    """(status, reason) -> what was not compared, the incomplete first, so that one reason is given once."""
    grouped: dict[tuple[str, str], list[str]] = {}
    if report.problem is None:
        for check, reason in report.reasons.items():
            status = "skipped" if report.checks.get(check) == "skipped" else "incomplete"
            grouped.setdefault((status, reason), []).append(check)
        for reason, subjects in left_out(report).items():
            grouped.setdefault(("skipped", reason), []).append(subjects)
    return dict(sorted(grouped.items(), key=lambda item: item[0][0]))


def title(finding: Finding) -> str:
    return f"{finding.severity}[{finding.cause}]"


def shown_places(finding: Finding) -> list[Place]:
    """The user's likeliest lines, then the line inside a library where the layer is really built."""
    own = [place for place in finding.where if not place.library]
    library = [place for place in finding.where if place.library]
    return own[:3] + library[:1]


def shown_reference_places(finding: Finding) -> list[Place]:
    return [place for place in finding.reference_where if not place.library][:2]


def diff_lines(diff: str) -> list[tuple[str, str]]:
    """Each line with its kind: "added", "removed", "context", or "place" for the file and line that follow."""
    lines, file, old, new = [], "", 0, 0
    for line in diff.rstrip("\n").split("\n"):
        if old or new:
            lines.append(({"+": "added", "-": "removed"}.get(line[:1], "context"), as_line(line.rstrip("\r"))))
            old, new = old - (line[:1] in " -"), new - (line[:1] in " +")
        elif hunk := re.match(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@", line):
            old, new = int(hunk[2] or 1), int(hunk[3] or 1)
            lines.append(("place", as_line(f"{file}:{hunk[1]}")))
        elif line.startswith("+++ "):
            file = line[4:].removeprefix("b/")
    return lines


@dataclass(frozen=True)
class Detail:
    """One labelled line under a finding."""

    label: str
    text: str
    names: str = ""
    diff: str = ""


def details(finding: Finding) -> list[Detail]:
    lines = [
        Detail("reference", finding.reference_does, some_of(finding.reference)),
        Detail("port", finding.port_does, some_of(finding.port)),
        Detail("fix", finding.fix, diff=finding.diff),
        _proof(finding),
        Detail("accepted", finding.accepted or ""),
    ]
    return [line for line in lines if line.text or line.names or line.diff]


def _proof(finding: Finding) -> Detail:
    before, after = error_text(finding.error), error_text(finding.error_after_fix)
    if finding.diff:
        falls = f"the error falls from {before} to {after} (rounding)" if before and after else "the difference is gone"
        return Detail("confirmed", f"the port was run with this edit, and {falls}")
    if finding.confirmed and before and after:
        return Detail("confirmed", f"with the fix, the error falls from {before} to {after} (rounding)")
    if finding.confirmed:
        return Detail("confirmed", f"the difference was seen directly{f', at {before}' * bool(before)}; no fix was run")
    if before and after:
        return Detail("error", f"{before}, and {after} with the fix; not confirmed")
    return Detail("error", f"{before}; no experiment confirmed a fix" if before else "")


@dataclass(frozen=True)
class RowGroup:
    """Consecutive rows of the side-by-side summary, shown or folded together."""

    start: int
    rows: Sequence[LayerRow]
    folded: bool

    @property
    def summary(self) -> str:
        if self.rows[0].status == "unchecked":
            return f"{counted(len(self.rows), 'layer')} not checked"
        errors = [row.error for row in self.rows if row.error is not None and is_finite(row.error)]
        worst = f", largest error {error_text(max(errors))}" if errors else ""
        return f"{counted(len(self.rows), 'layer')} agree{worst}"


def runs(layers: Sequence[LayerRow]) -> list[RowGroup]:
    """The layers, with each long stretch that agrees, or was not checked, marked for folding."""
    found, start = [], 0
    for status, group in groupby(layers, key=lambda row: row.status):
        rows = list(group)
        found.append(RowGroup(start, rows, status in ("agrees", "unchecked") and len(rows) >= _SHORTEST_FOLD))
        start += len(rows)
    return found
