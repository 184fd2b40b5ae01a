"""The result of one run, as plain data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from portproof.ledger.entry import Entry, Omission, Status, Verdict, verdict_of
from portproof.report.finding import Finding, LayerRow, LoadEvent, LossRow, SampleView

Side = Literal["reference", "port"]

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "error": 2}


@dataclass(frozen=True, repr=False)
class Report:
    """What portproof found. `print(report)` shows it; a notebook shows the HTML view.

    >>> report = portproof.compare("my_port")
    >>> report.verdict, report.checks["forward"]
    ('fail', 'fail')
    >>> [(finding.cause, finding.where[0].line) for finding in report.findings]
    [('padding', 14)]

    A report is true only if it passed, so `assert report` is a gate.
    """

    name: str
    checks: Mapping[str, Status]
    command: Literal["compare", "audit"] = "compare"
    reasons: Mapping[str, str] = field(default_factory=dict)
    ledger: tuple[Entry, ...] = ()  # `checks` and `reasons` sum it up
    not_compared: tuple[Omission, ...] = ()
    coverage: Mapping[str, int] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()
    layers: tuple[LayerRow, ...] = ()
    losses: tuple[LossRow, ...] = ()
    curves: Mapping[str, Mapping[str, Sequence[float | None]]] = field(default_factory=dict)
    rates: Mapping[str, Mapping[str, Sequence[float]]] = field(default_factory=dict)  # see Outcome
    loads: tuple[LoadEvent, ...] = ()
    samples: tuple[SampleView, ...] = ()
    tolerance: Mapping[str, float] = field(default_factory=dict)  # the checks that port.toml loosened
    strict: bool = False
    partial: bool = False
    inference: bool = False  # only evaluation mode was compared
    next_layer: str | None = None
    problem: str | None = None  # why nothing could run
    problem_side: Side | None = None
    folder: Path | None = None  # what relative places are relative to

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.checks.values())

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        """The JSON report, as `--json` writes it."""
        from portproof.report.json_file import to_dict

        return to_dict(self)

    @staticmethod
    def load(path: str | Path) -> Report:
        """Read a file that `--json` wrote for one port."""
        from portproof.report.json_file import load

        return load(Path(path))

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        from portproof.report.terminal import plain_text

        return plain_text(self)

    def __repr__(self) -> str:
        causes = ", ".join(finding.cause for finding in self.findings)
        return f"<Report {self.name!r}: {self.verdict}{f' ({causes})' if causes else ''}>"

    def _repr_html_(self) -> str:
        from portproof.report.html import notebook_frame

        return notebook_frame(self)


def overall_verdict(reports: Iterable[Report]) -> Verdict:
    """As within one report, a failure outranks what could not be checked."""
    verdicts = {report.verdict for report in reports}
    if "fail" in verdicts:
        return "fail"
    return "pass" if verdicts == {"pass"} else "error"


def exit_status(reports: Iterable[Report]) -> int:
    return EXIT_STATUS[overall_verdict(reports)]
