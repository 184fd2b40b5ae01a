"""Where a port stands, ticked from a report's evidence. A step that was not checked is never ticked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from portproof.report.finding import MODEL_CHECKS
from portproof.report.report import Report, Side
from portproof.report.text import as_line, place_text

StepStatus = Literal["done", "failed", "unchecked"]
_Standing = tuple[StepStatus, str]  # and what to do about it


@dataclass(frozen=True)
class Step:
    step: str  # a fixed name, for scripts
    title: str
    status: StepStatus
    next: str = ""  # what to do, unless it is done
    yours: bool = False  # no tool can check it


def checklist(report: Report) -> list[Step]:
    if report.command == "audit":
        return []
    standings = [
        ("environment", "The author's environment runs", _runs(report, "reference")),
        ("recorded", "The reference's first steps are recorded", _recorded(report)),
        ("builds", "The port builds", _runs(report, "port")),
        ("structure", "The structure matches", _of_checks(report, "architecture")),
        ("weights", "The weights transfer", _of_checks(report, "weights")),
        ("layers", "Every layer agrees", _layers(report)),
        ("losses", "Each loss term agrees", _of_checks(report, "losses")),
        ("preprocessing", "Preprocessing agrees", _of_checks(report, "preprocessing")),
        ("init", "Pretrained weights survive initialisation", _of_checks(report, "init")),
        ("learning", "Gradients and updates agree", _of_checks(report, "gradients", "updates")),
        ("state", "State is reset", _of_checks(report, "state")),
        ("first-steps", "The first steps of training agree", _first_steps(report)),
    ]
    steps = [Step(name, title, *standing) for name, title, standing in standings]
    return [
        Step("paper", "Read the paper beside the author's code", "unchecked", yours=True),
        *steps,
        Step("ready", "Ready for the full run", *_ready(steps)),
        Step("evaluate", "Evaluate the finished run as the paper does", "unchecked", yours=True),
    ]


def next_action(report: Report) -> str:
    """The one thing to do now: mend what failed, else finish what was begun, else switch on what was skipped."""
    if report.problem is not None:
        return report.problem
    steps = [step for step in checklist(report) if not step.yours]
    for step in steps:
        if step.status == "failed":
            return step.next
    for check, status in report.checks.items():
        if status == "incomplete":
            return report.reasons[check]
    for step in steps:
        if step.status == "unchecked" and step.step != "recorded":  # it follows from the losses and the updates
            return f"{step.title}? That is not checked yet. {step.next}"
    return "Start the full run, then evaluate it as the paper does."


def _runs(report: Report, side: Side) -> _Standing:
    if report.problem is None:
        return "done", ""
    return ("failed", report.problem) if report.problem_side == side else ("unchecked", "")


def _of_checks(report: Report, *checks: str) -> _Standing:
    if report.problem is not None:
        return "unchecked", ""
    for finding in report.findings:
        if finding.check in checks and finding.fails(report.strict):
            at = f" at {place_text(finding.where[0])}" if finding.where else ""
            return "failed", f"Mend {finding.cause}{at}. {finding.fix or finding.message}"
    for check in checks:
        if report.checks.get(check) not in ("pass", "warn"):
            return "unchecked", report.reasons.get(check, "")
    return "done", ""


def _layers(report: Report) -> _Standing:
    status, advice = _of_checks(report, "forward")
    if status == "done" and report.next_layer is not None:
        return "unchecked", f"It matches up to here; next comes {as_line(report.next_layer)}."
    return status, advice


def _recorded(report: Report) -> _Standing:
    if any(sides.get("reference") for sides in report.curves.values()):
        return "done", ""
    return "unchecked", report.reasons.get("updates", "") if report.problem is None else ""


def _first_steps(report: Report) -> _Standing:
    status, advice = _of_checks(report, "updates")
    if status != "done":
        return "unchecked", advice if status == "unchecked" else "Mend the updates first."
    # The steps are replayed with the fixes of earlier findings applied, so they say little of the port as it is.
    if _of_checks(report, *MODEL_CHECKS, "losses", "gradients")[0] != "done":
        return "unchecked", "Complete the steps above first."
    if not any(sides.get("reference") and sides.get("port") for sides in report.curves.values()):
        return "unchecked", "No steps were compared. Give both sides losses()."
    return "done", ""


def _ready(steps: list[Step]) -> _Standing:
    statuses = {step.status for step in steps}
    if statuses == {"done"}:
        return "done", ""
    return "failed" if "failed" in statuses else "unchecked", ""
