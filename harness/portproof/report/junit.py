"""The report as JUnit XML: a test suite for each port, and a test case for each check."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from portproof.report import wording
from portproof.report.annotations import from_root
from portproof.report.report import Report
from portproof.report.terminal import finding_text
from portproof.report.text import as_line, as_text

_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(reports: Sequence[Report]) -> str:
    root = Element("testsuites", name="portproof")
    for report in reports:
        suite = SubElement(root, "testsuite", name=as_line(report.name))
        properties = SubElement(suite, "properties")
        SubElement(properties, "property", name="verdict", value=report.verdict)
        for check, tolerance in report.tolerance.items():
            SubElement(properties, "property", name=f"tolerance.{check}", value=f"{tolerance:g}")
        suite.extend(_case(report, check) for check in report.checks)
    for element in (root, *root):
        element.attrib |= {count: str(len(list(element.iter(tag)))) for count, tag in _COUNTS.items()}
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"


def _case(report: Report, check: str) -> Element:
    case = Element("testcase", classname=f"portproof.{as_line(report.name)}", name=check)
    status, reason = report.checks[check], as_text(report.reasons.get(check, ""))
    findings = [finding for finding in report.findings if finding.check == check]
    failing = [finding for finding in findings if finding.fails(report.strict)]
    if failing:
        message = "; ".join(f"{wording.title(finding)}: {finding.message}" for finding in failing)
        failure = SubElement(case, "failure", message=as_line(message), type=failing[0].cause)
        failure.text = "\n".join(map(finding_text, failing))
        for place in wording.shown_places(failing[0])[:1]:
            file = from_root(place.file, report.folder)
            case.attrib |= {"file": as_line(file), "line": str(place.line)}
    elif status == "incomplete" or set(report.checks.values()) == {"skipped"}:  # exit 2 never shows as green
        SubElement(case, "error", message=reason.partition("\n")[0], type=status).text = reason
    elif status == "skipped":
        SubElement(case, "skipped", message=reason)
    if others := [finding for finding in findings if not finding.fails(report.strict)]:
        SubElement(case, "system-out").text = "\n".join(map(finding_text, others))
    return case
