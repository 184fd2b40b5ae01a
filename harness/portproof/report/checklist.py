"""Where a port stands, ticked from the ledger. A step is ticked only if all of it was measured."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from portproof.ledger.entry import Entry, Omission
from portproof.report.finding import MODEL_CHECKS
from portproof.report.report import Report, Side
from portproof.report.text import as_line, place_text

StepStatus = Literal["done", "failed", "unchecked"]
_FOLLOW = ("recorded", "first-steps", "ready")  # from the other steps


class _Standing(NamedTuple):
    status: StepStatus
    next: str = ""
    in_part: bool = False


@dataclass(frozen=True)
class ChecklistItem:
    step: str  # a fixed name, for scripts
    title: str
    status: StepStatus
    next: str = ""  # what to do, unless it is done
    in_part: bool = False  # what was measured agrees, but the files don't allow all of it
    yours: bool = False  # no tool can check it


def checklist(report: Report) -> list[ChecklistItem]:
    if report.command == "audit":
        return []
    standings = [
        ("environment", "The author's environment runs", _runs(report, "reference")),
        ("recorded", "The reference's first steps are recorded", _recorded(report)),
        ("builds", "The port builds", _runs(report, "port")),
        ("structure", "The structure matches", _of_checks(report, "architecture")),
        ("weights", "The weights transfer", _of_checks(report, "weights")),
        ("layers", "Every layer agrees", _layers(report)),
        ("data", "The batches agree", _of_checks(report, "data")),
        ("losses", "Each loss term agrees", _of_checks(report, "losses")),
        ("preprocessing", "Preprocessing agrees", _of_checks(report, "preprocessing")),
        ("init", "Initialisation and loading are sound", _of_checks(report, "init")),
        ("learning", "Gradients and updates agree", _of_checks(report, "gradients", "updates")),
        ("state", "State is reset", _of_checks(report, "state")),
        ("loop", "The loop between the steps agrees", _of_checks(report, "loop")),
        ("first-steps", "The first steps of training agree", _first_steps(report)),
    ]
    foreign = {"data", "preprocessing", "state", "loop"} - set(report.checks)  # to a pair of this kind
    steps = [ChecklistItem(name, title, *standing) for name, title, standing in standings if name not in foreign]
    return [
        ChecklistItem("paper", "Read the paper beside the author's code", "unchecked", yours=True),
        *steps,
        ChecklistItem("ready", "Ready for the full run", _ready(report, steps)),
        ChecklistItem("evaluate", "Evaluate the finished run as the paper does", "unchecked", yours=True),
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
        if step.status == "unchecked" and not step.in_part and step.step not in _FOLLOW:
            return f"{step.title}? That is not checked yet. {step.next}"
    if left := " ".join(dict.fromkeys(step.next for step in steps if step.status != "done" and step.next)):
        return f"All that was compared agrees. Look at the rest yourself before the full run. {left}"
    return "Start the full run, then evaluate it as the paper does."


def _is_measured(entry: Entry) -> bool:
    return entry.status == "agrees" or (entry.status == "waived" and entry.error is not None)


def _runs(report: Report, side: Side) -> _Standing:
    if report.problem is not None and report.problem_side == side:
        return _Standing("failed", report.problem)
    return _Standing("done" if any(_is_measured(e) or e.status == "differs" for e in report.ledger) else "unchecked")


def _of_checks(report: Report, *checks: str) -> _Standing:
    if report.problem is not None:
        return _Standing("unchecked")
    for finding in report.findings:
        if finding.check in checks and finding.fails(report.strict):
            at = f" at {place_text(finding.where[0])}" if finding.where else ""
            return _Standing("failed", f"Mend {finding.cause}{at}. {finding.fix or finding.message}")
    for check in checks:
        if report.checks.get(check) not in ("pass", "warn"):
            return _Standing("unchecked", report.reasons.get(check, ""))
    left: list[Entry | Omission] = [*(each for each in report.ledger if not _is_measured(each)), *report.not_compared]
    for each in (each for each in left if each.check in checks and each.subject):
        return _Standing("unchecked", f"Not compared: {each.subject}. {each.reason}", in_part=True)
    return _Standing("done")


def _layers(report: Report) -> _Standing:
    standing = _of_checks(report, "forward")
    if standing.status != "failed" and report.next_layer is not None:
        return _Standing("unchecked", f"It matches up to here; next comes {as_line(report.next_layer)}.")
    return standing


def _recorded(report: Report) -> _Standing:
    return _Standing("done" if any(sides.get("reference") for sides in report.curves.values()) else "unchecked")


def _first_steps(report: Report) -> _Standing:
    """Steps prove little unless what they rest on agrees."""
    standing = _of_checks(report, *MODEL_CHECKS, "losses", "gradients", "updates")
    if standing.status != "done":
        return _Standing("unchecked", in_part=standing.in_part)
    if not any(sides.get("reference") and sides.get("port") for sides in report.curves.values()):
        return _Standing("unchecked", "No run of several steps was compared.")
    return standing


def _ready(report: Report, steps: list[ChecklistItem]) -> StepStatus:
    if report.verdict == "fail" or any(step.status == "failed" for step in steps):
        return "failed"
    return "done" if report and all(step.status == "done" for step in steps) else "unchecked"
