"""The report in a terminal: the verdict, what was not compared, the findings, and both architectures."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from portproof.ir.place import Place
from portproof.report import wording
from portproof.report.annotations import add_to_summary, workflow_commands
from portproof.report.checklist import checklist, next_action
from portproof.report.console import (
    PLAIN_WIDTH,
    Verbatim,
    columns,
    hanging,
    lay_out,
    print_blocks,
    terminal_width,
    text,
    write,
)
from portproof.report.finding import Finding, LayerRow
from portproof.report.report import Report, overall_verdict
from portproof.report.text import (
    as_line,
    as_text,
    counted,
    error_text,
    place_text,
    shape_text,
    share_text,
    some_of,
    value_text,
)

Blocks = Iterator[RenderableType]

_STYLES = {
    **dict.fromkeys(("pass", "done"), "bold green"),
    **dict.fromkeys(("fail", "failed", "error", "differs", "extra", "missing"), "bold red"),
    **dict.fromkeys(("warn", "warning"), "bold yellow"),
    **dict.fromkeys(("skipped", "unchecked"), "dim"),
    "incomplete": "bold magenta",
    "note": "bold cyan",
}
_DIFF_STYLES = {"added": "green", "removed": "red", "context": "", "place": "dim"}
_MARKS = {"agrees": "=", "differs": "x", "extra": "+", "missing": "-", "unchecked": "?"}
_TICKS = {"done": "[x]", "failed": "[!]", "unchecked": "[ ]"}
_MOST_ROWS = 16  # of the layer table, without --verbose
_MOST_OMISSIONS = 5
_TWO_SHAPES_WIDTH = 110  # from here on, a row has room for both sides' shapes
_BLANK = Text(" ")


def show(reports: Sequence[Report], verbose: bool = False) -> None:
    """Print the reports, a summary if there are several, and annotations under GitHub Actions."""
    for index, report in enumerate(reports):
        print_blocks([*[_BLANK] * bool(index), *_report(report, verbose, terminal_width())])
    if len(reports) > 1:
        print_blocks(_summary(reports))
    if os.environ.get("GITHUB_ACTIONS") == "true":
        write("".join(f"{line}\n" for report in reports for line in workflow_commands(report)))
        add_to_summary(reports)


def show_repair(mended: Sequence[Finding], diff: str, is_written: bool) -> None:
    """What `portproof fix` did, above the report on the port as it leaves it."""
    verb = "fixed" if is_written else "can fix"
    rows = [[text(verb, "bold green"), text(f"{wording.title(each)}: {each.message}")] for each in mended]
    said = [columns(rows, indent=0)] if rows else [] if diff else [text("No file was changed.")]
    print_blocks([*said, *[_BLANK] * bool(diff), *diff_blocks(diff), _BLANK])


def show_checklist(report: Report) -> None:
    print_blocks(_checklist(_from_here(report)))


def plain_text(report: Report, verbose: bool = False, width: int = PLAIN_WIDTH) -> str:
    return lay_out(_report(report, verbose, width), width)


def finding_text(finding: Finding) -> str:
    return lay_out(_finding(finding, PLAIN_WIDTH), PLAIN_WIDTH)


def check_text(report: Report, check: str) -> str:
    """What one check found, and what it could not measure."""
    findings = [finding_text(each) for each in _from_here(report).findings if each.check == check]
    return "\n".join([*findings, as_text(report.reasons.get(check, ""))]).strip()


def _report(report: Report, verbose: bool, width: int) -> Blocks:
    yield _verdict(report)
    if report.problem is not None:
        yield Verbatim(as_text(report.problem))
        return
    report = _from_here(report)
    yield from _not_compared(report, verbose, width)
    in_full = [finding for finding in report.findings if verbose or finding.fails(report.strict)]
    folded = [finding for finding in report.findings if finding not in in_full]
    sections = [*(_finding(finding, width, verbose) for finding in in_full), _folded(folded)]
    sections += [_layers(report.layers, verbose, width), _spikes(report), _losses(report)]
    if verbose:
        sections += [_curves(report), _loads(report)]
    for section in (*sections, _checks(report, width), _next(report, bool(folded), width)):
        if blocks := list(section):
            yield _BLANK
            yield from blocks


def _from_here(report: Report) -> Report:
    """With paths from the working directory, for an editor to open, if the port's folder is under that."""
    folder = report.folder
    if folder is None or not folder.is_relative_to(Path.cwd()):
        return report

    def path(file: str) -> str:
        return file if os.path.isabs(file) else Path(os.path.relpath(folder / file)).as_posix()

    def moved(finding: Finding) -> Finding:
        ours, theirs = (
            tuple(replace(place, file=path(place.file)) for place in places)
            for places in (finding.where, finding.reference_where)
        )
        diff = re.sub(r"(?m)^(\+\+\+ b/)(.*)", lambda header: header[1] + path(header[2]), finding.diff)
        return replace(finding, where=ours, reference_where=theirs, diff=diff)

    return replace(report, findings=tuple(map(moved, report.findings)))


def _not_compared(report: Report, verbose: bool, width: int) -> Blocks:
    """What keeps the port from passing is given in full, and what its files don't ask for in a line each."""
    reasons = wording.reasons_by_text(report).items()
    rest = 0 if verbose else max(0, sum(status == "skipped" for (status, _), _ in reasons) - _MOST_OMISSIONS)
    for (status, reason), names in list(reasons)[: len(reasons) - rest]:
        label = text(f"  {'incomplete' if status == 'incomplete' else 'not compared':14}", _STYLES[status])
        yield from hanging(label, f"{', '.join(names)}: {reason}", width)
    if rest:
        yield text(f"{'':16}and {rest} more, which --verbose shows", "dim")


def _folded(findings: Sequence[Finding]) -> Blocks:
    for finding in findings:
        line = _heading(finding).append("".join(f" {place_text(p)}" for p in wording.shown_places(finding)[:1]) + ": ")
        yield Verbatim().append(line).append(as_line(finding.message))


def _next(report: Report, has_folded: bool, width: int) -> Blocks:
    failing = [finding for finding in report.findings if finding.fails(report.strict)]
    hints = ["`portproof fix` makes the edits shown."] * any(finding.diff for finding in failing)
    hints += [f"`portproof explain {finding.cause}` describes a cause." for finding in failing[:1]]
    hints += ["--verbose shows every finding in full."] * has_folded
    yield from hanging(Text(), " ".join(hints), width, "dim") if hints else ()


def _verdict(report: Report) -> Text:
    label = wording.verdict_label(report)
    line = Text.assemble((label, _STYLES[label.lower()]))
    if conditions := wording.conditions(report):
        line.append(f" with {conditions}", "yellow")
    return line.append("  ").append(as_line(report.name), "bold").append(f": {wording.headline(report)}")


def _heading(finding: Finding) -> Text:
    accepted = finding.accepted is not None
    return Text().append(
        wording.title(finding) + " (accepted)" * accepted, "dim" if accepted else _STYLES[finding.severity]
    )


def _finding(finding: Finding, width: int, every_name: bool = False) -> Blocks:
    yield from hanging(_heading(finding).append(": "), finding.message, width, "bold", indent=2)
    ours, theirs = wording.shown_places(finding), wording.shown_reference_places(finding)
    gutter = max([2, *(len(str(place.line)) for place in (*ours, *theirs))])
    for mark, places in (("-->", ours), (":::", theirs)):
        for place in places:
            yield from _place(place, gutter, mark)
    lines = wording.details(finding)
    if every_name:
        lines += [
            wording.Detail(f"all {len(names)}", some_of(names, len(names)))
            for names in (finding.reference, finding.port)
            if len(names) > 1
        ]
    names_width = max((len(line.names) for line in lines), default=0)
    # Side by side if both sides' names and words fit on a line; else the words go under the names.
    beside = all(names_width + len(line.text) < 64 for line in lines if line.names)
    for line in lines:
        label = text(f"   {line.label:11}", "bold blue")
        for words in _detail(line, names_width, beside):
            yield from hanging(label, words, width)
            label = text(" " * len(label))
        yield from diff_blocks(line.diff, indent=14)


def diff_blocks(diff: str, indent: int = 0) -> Blocks:
    for kind, line in wording.diff_lines(diff):
        yield Verbatim(" " * indent).append(line, _DIFF_STYLES[kind])


def _detail(line: wording.Detail, names_width: int, beside: bool) -> list[str]:
    if not (line.names and line.text):
        return [line.names or line.text]
    return [f"{line.names:{names_width}}   {line.text}"] if beside else [line.names, line.text]


def _place(place: Place, gutter: int, mark: str) -> Blocks:
    arrow = Verbatim(" " * gutter)
    arrow.append(f"{mark} ", "bold blue")
    yield arrow.append(place_text(place)).append(" (in a library)" * place.library, "dim")
    if place.source:
        yield Verbatim().append(f"{place.line:{gutter}} |  ", "bold blue").append(as_line(place.source.strip()))


def _layers(layers: Sequence[LayerRow], verbose: bool, width: int) -> Blocks:
    if not layers:
        return
    wide = width >= _TWO_SHAPES_WIDTH
    titles = ["", "reference", *["output", "params"] * wide, "port", "output", "params", "error"]
    rows = [[text(title, "bold") for title in titles]]
    shown = 0
    for run in wording.runs(layers):
        folded = run.folded and not verbose
        for row in run.rows[:1] if folded else run.rows:
            if verbose or len(rows) <= _MOST_ROWS:
                rows.append(_fold(run, wide) if folded else _layer(row, wide))
                shown += len(run.rows) if folded else 1
    yield columns(rows, indent=1, right=(3, 6, 7) if wide else (4, 5))
    legend = [f"{mark} {status}" for status, mark in _MARKS.items() if any(row.status == status for row in layers)]
    rest = f"{counted(len(layers) - shown, 'more layer')}; " if shown < len(layers) else ""
    hint = f"  ({rest}--verbose shows all)" if rest or len(rows) <= len(layers) else ""
    yield text(f" {'  '.join(legend)}{hint}", "dim")


def _layer(row: LayerRow, wide: bool) -> list[Text]:
    style = _STYLES.get(row.status, "")
    reference = [shape_text(row.reference_shape), _count(row.reference_parameters)]
    port = [shape_text(row.port_shape), _count(row.port_parameters)]
    if not wide and row.port is None:
        port = reference
    elif not wide and row.reference is not None and row.reference_parameters != row.port_parameters:
        port[1] = f"{row.reference_parameters:,}/{row.port_parameters:,}"
    cells = [as_line(row.reference or "-"), *reference * wide, as_line(row.port or "-"), *port]
    return [text(_MARKS[row.status], style), *map(text, cells), text(error_text(row.error), style)]


def _fold(run: wording.RowGroup, wide: bool) -> list[Text]:
    label = f"... {counted(len(run.rows), 'layer')}"
    reference, port = sum(r.reference_parameters for r in run.rows), sum(r.port_parameters for r in run.rows)
    worst = max((row.error for row in run.rows if row.error is not None), default=None)
    cells = [label, *["", _count(reference)] * wide, "...", "", _count(port), error_text(worst)]
    return [text(cell, "dim") for cell in (_MARKS[run.rows[0].status], *cells)]


def _count(parameters: int) -> str:
    return f"{parameters:,}" if parameters else ""


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]], numbers: bool = True) -> Blocks:
    """Columns that are empty in every row are left out."""
    if rows:
        used = [index for index in range(len(titles)) if any(row[index] for row in rows)]
        cells = [[text(titles[i], "bold") for i in used], *([text(as_line(row[i])) for i in used] for row in rows)]
        yield columns(cells, indent=1, right=range(1, len(used)) if numbers else ())


def _spikes(report: Report) -> Blocks:
    rows = [
        [row.port or "", error_text(s.l1), f"{s.count:,}", *map(share_text, (s.rate, s.silent, s.saturated))]
        for row in report.layers
        if (s := row.spikes)
    ]
    return _table(["spiking layer", "L1", "spikes", "rate", "silent", "saturated"], rows)


def _losses(report: Report) -> Blocks:
    rows = [
        [
            row.name if row.port_name in (None, row.name) else f"{row.name} ({row.port_name})",
            value_text(row.reference),
            value_text(row.port),
            "" if row.ratio is None else f"{row.ratio:.4g}",
            share_text(row.gradient_share),
        ]
        for row in report.losses
    ]
    if caption := wording.losses_caption(report):
        yield columns([[text(caption, "dim")]], indent=1)
    yield from _table(["loss term", "reference", "port", "ratio", "of gradient"], rows)


def _curves(report: Report) -> Blocks:
    rows = [
        [term, side, "  ".join(map(value_text, values))]
        for term, sides in report.curves.items()
        for side, values in sides.items()
    ]
    return _table(["first steps", "side", "values"], rows, numbers=False)


def _loads(report: Report) -> Blocks:
    rows = [[e.action, some_of(e.tensors), place_text(e.where[0]) if e.where else ""] for e in report.loads]
    return _table(["write", "tensors", "at"], rows, numbers=False)


def _checks(report: Report, width: int) -> Blocks:
    rows = [
        (status, ", ".join(check for check, its_status in report.checks.items() if its_status == status))
        for status in ("fail", "warn", "pass")
    ]
    for label, words in (*rows, ("coverage", wording.coverage_text(report)), *(("remark", r) for r in report.remarks)):
        yield from hanging(text(f" {label:10}", _STYLES.get(label, "bold")), words, width) if words else ()


def _summary(reports: Sequence[Report]) -> Blocks:
    verdict = overall_verdict(reports)
    passed = sum(report.verdict == "pass" for report in reports)
    yield _BLANK
    yield Text.assemble((verdict.upper(), _STYLES[verdict]), f"  {passed} of {counted(len(reports), 'port')} passed")
    yield columns(
        [
            text(label := wording.verdict_label(report), _STYLES[label.lower()]),
            text(as_line(report.name)),
            text(wording.headline(report)),
        ]
        for report in reports
    )


def _checklist(report: Report) -> Blocks:
    yield _verdict(report)
    yield _BLANK
    yield columns(
        (
            [
                text(_TICKS[step.status], _STYLES[step.status]),
                text(step.title),
                text("yours to do" if step.yours else "in part" if step.in_part else step.status, _STYLES[step.status]),
            ]
            for step in checklist(report)
        ),
        indent=1,
    )
    yield _BLANK
    yield from hanging(text("Next:  ", "bold"), next_action(report), terminal_width())
