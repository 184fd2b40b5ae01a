"""GitHub Actions workflow commands, which put each finding on the user's line in a pull request."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from portproof.report import wording
from portproof.report.finding import Finding
from portproof.report.report import Report
from portproof.report.text import as_text, place_text
from portproof_shared.roots import repository


def add_to_summary(reports: Sequence[Report]) -> None:
    """GitHub shows ten annotations of each level for a step. The step's summary has room for every finding."""
    if file := os.environ.get("GITHUB_STEP_SUMMARY"):
        from portproof.report.markdown import render

        with open(file, "a", encoding="utf-8") as summary:
            summary.write(render(reports) + "\n")


def workflow_commands(report: Report) -> Iterator[str]:
    if report.problem is not None:
        yield _command("error", report.problem, title=f"portproof could not check {report.name}")
    for finding in report.findings:
        message = "\n".join(
            [finding.message]
            + [" ".join(filter(None, (f"{d.label}:", d.names, d.text))) for d in wording.details(finding)]
            + [f"the reference's line: {place_text(place)}" for place in wording.shown_reference_places(finding)]
            + [line for _, line in wording.diff_lines(finding.diff)]
        )
        place = _place(finding, report.folder)
        yield _command(_level(finding, report.strict), message, **place, title=f"portproof {wording.title(finding)}")
    for (status, reason), checks in wording.reasons_by_text(report).items():
        if status == "incomplete":
            yield _command("error", reason, title=f"portproof {report.name}: {' and '.join(checks)} incomplete")


def _level(finding: Finding, strict: bool) -> str:
    if finding.fails(strict):
        return "error"
    return "warning" if finding.severity == "warning" and finding.accepted is None else "notice"


def from_root(file: str, folder: Path | None) -> str:
    """GitHub and GitLab want a path from the root of the repository."""
    path = Path(os.path.normpath((folder or Path.cwd()) / file))
    stated = os.environ.get("GITHUB_WORKSPACE") or os.environ.get("CI_PROJECT_DIR")
    root = Path(stated or repository(str(folder or Path.cwd())) or ".").resolve()
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _place(finding: Finding, folder: Path | None) -> dict[str, str]:
    for place in finding.where:
        if not place.library:
            return {"file": from_root(place.file, folder), "line": str(place.line)}
    return {}


def _command(level: str, message: str, **properties: str) -> str:
    listed = ",".join(f"{key}={_escaped(v).replace(':', '%3A').replace(',', '%2C')}" for key, v in properties.items())
    return f"::{level} {listed}::{_escaped(message)}"


def _escaped(text: str) -> str:
    return as_text(text).replace("%", "%25").replace("\n", "%0A")
