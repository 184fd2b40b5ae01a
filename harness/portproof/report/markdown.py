"""The report as GitHub- and GitLab-flavoured Markdown, for a pull request or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from portproof.report import wording
from portproof.report.checklist import checklist
from portproof.report.finding import Finding, LayerRow
from portproof.report.report import Report, overall_verdict
from portproof.report.text import as_line, as_text, counted, error_text, place_text, shape_text, value_text

_MARKS = {"pass": "\N{WHITE HEAVY CHECK MARK}", "fail": "\N{CROSS MARK}", "error": "\N{WARNING SIGN}"}
_MOST_ROWS = 100  # a pull request comment holds 65,536 characters
# Punctuation that starts markup, HTML, a formula, a mention or a reference to an issue.
_ACTIVE = re.compile(r"[\\`*_\[\]<>&|~$!#@]")
_CODE_SPAN = re.compile(r"`([^`\n]+)`")


def render(reports: Sequence[Report]) -> str:
    blocks = [*_summary(reports), *(block for report in reports for block in _report(report))]
    return "\n\n".join(blocks) + "\n"


def _summary(reports: Sequence[Report]) -> Iterator[str]:
    if len(reports) > 1:
        passed = sum(report.verdict == "pass" for report in reports)
        yield f"# {_MARKS[overall_verdict(reports)]} {passed} of {counted(len(reports), 'port')} passed"
        rows = ([_code(r.name), wording.verdict_label(r), _plain(wording.headline(r))] for r in reports)
        yield _table(["port", "verdict", "findings"], rows)


def _report(report: Report) -> Iterator[str]:
    yield f"## {_MARKS[report.verdict]} {wording.verdict_label(report)}: {_code(report.name)}"
    facts = [wording.headline(report), wording.conditions(report), wording.coverage_text(report)]
    yield _plain("; ".join(filter(None, facts)) + ".")
    if report.problem is not None:
        yield _fenced(report.problem, "text")
        return
    for finding in report.findings:
        yield from _finding(finding)
    yield "### Checks"
    yield _table(
        ["check", "status", "why"],
        (
            [check, f"**{status}**" if status in ("fail", "incomplete") else status, _prose(report.reasons.get(check))]
            for check, status in report.checks.items()
        ),
    )
    if left_out := wording.left_out(report):
        yield "\n".join(f"- Not compared: {_plain(parts)}. {_prose(reason)}" for reason, parts in left_out.items())
    if report.remarks:
        yield "\n".join(f"- Remark: {_prose(remark)}" for remark in report.remarks)
    if report.losses:
        rows = ([_code(row.name), *map(value_text, (row.reference, row.port, row.ratio))] for row in report.losses)
        table = _table(["term", "reference", "port", "ratio"], rows)
        yield _folded("Loss terms", f"{wording.losses_caption(report)}\n\n{table}".lstrip())
    if report.layers:
        yield _folded(f"Both architectures ({counted(len(report.layers), 'layer')})", _layers(report.layers))
    if steps := checklist(report):
        items = (
            f"- [{'x' if step.status == 'done' else ' '}] {step.title}"
            + " (yours to do)" * step.yours
            + " (**failed**)" * (step.status == "failed")
            for step in steps
        )
        yield _folded("Checklist", "\n".join(items))


def _finding(finding: Finding) -> Iterator[str]:
    yield f"### {_plain(wording.title(finding))}{' (accepted)' * (finding.accepted is not None)}"
    yield _prose(finding.message)
    if places := [*wording.shown_places(finding), *wording.shown_reference_places(finding)]:
        lines = (f"# {place_text(place)}\n{as_line(place.source.strip())}".strip() for place in places)
        yield _fenced("\n".join(lines), "python")
    items = []
    for line in wording.details(finding):
        first, _, code = line.text.partition("\n")
        words = ": ".join(filter(None, [line.names and _code(line.names), _prose(first)]))
        items.append(f"- **{line.label}** {words}")
        if code:
            items += [f"  {row}" for row in _fenced(code, "python").split("\n")]
        if line.diff:
            items += [f"  {row}" for row in _fenced(line.diff.rstrip("\r\n"), "diff").split("\n")]
    if items:
        yield "\n".join(items)


def _layers(layers: Sequence[LayerRow]) -> str:
    rows: list[list[str]] = []
    for run in wording.runs(layers):
        rows += [[f"*{run.summary}*", "", "", "", "", ""]] if run.folded else map(_layer, run.rows)
    table = _table(["reference", "output", "port", "output", "error", "status"], rows[:_MOST_ROWS])
    rest = len(rows) - _MOST_ROWS
    return f"{table}\n\nThe HTML and JSON reports have {counted(rest, 'more row')}." if rest > 0 else table


def _layer(row: LayerRow) -> list[str]:
    return [
        _code(row.reference or ""),
        shape_text(row.reference_shape),
        _code(row.port or ""),
        shape_text(row.port_shape),
        error_text(row.error),
        row.status if row.status in ("agrees", "unchecked") else f"**{row.status}**",
    ]


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _plain(text: str) -> str:
    """Every flavour of Markdown takes a backslash before its own marks, but only a character reference for the rest."""
    return _ACTIVE.sub(lambda m: f"\\{m[0]}" if m[0] in "*_[]!" else f"&#{ord(m[0])};", as_line(text))


def _code(text: str) -> str:
    if not text:
        return ""
    line = as_line(text)
    # Within backticks nothing can be escaped, and a bar would still end a table's cell.
    return f"<code>{_plain(text)}</code>" if re.search(r"[`|<>]", line) else f"`{line}`"


def _prose(text: str | None) -> str:
    """Our own sentences quote code in backticks; all else in them is plain text."""
    parts = _CODE_SPAN.split(as_text(text or "").strip())
    words = "".join(
        _code(part) if index % 2 else "<br>".join(map(_plain, part.split("\n"))) for index, part in enumerate(parts)
    )
    return re.sub(r"^(\d*)([-+.)=])(?!\d)", r"\1\\\2", words)  # nor is it a list or a rule


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{as_text(text)}\n{fence}"
