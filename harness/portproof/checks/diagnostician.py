"""What the checks ask of diagnosis. The answers only explain: this plainest one names nothing, and gates alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from portproof.ir.node import Node
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.report.finding import Finding

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison
    from portproof.checks.losses.backward import Backward, GradientMismatch
    from portproof.checks.passes import AlignedPass


class Diagnostician:
    def __init__(self) -> None:
        self.failures: list[str] = []  # tracebacks of our own, each of which cost an explanation

    def explain(self, segment: Segment) -> Diagnosis:
        """Here, only what lets a sweep go on: the reference's tensor, in place of the one that differs."""
        (error, layout), end, goal = segment.error(), segment.end, segment.goal
        patches = {end: segment.graft(goal, layout, end.shape, end)} if end.size == goal.size else {}
        problem = "The result differs from the reference's in {layers}."
        return Diagnosis("unexplained", problem, blamed=(end,), patches=patches, error=error)

    def repeat(self, segment: Segment) -> Diagnosis | None:
        return None

    def of_pass(
        self, comparison: Comparison, alignment: Alignment, diagnoses: Sequence[Diagnosis], check: str
    ) -> list[Finding]:
        """A finding for each mistake in this pass that no earlier pass has shown."""
        return []

    def of_terms(self, aligned: AlignedPass, findings: list[Finding]) -> list[Finding]:
        """The findings on loss terms, with those that are one mistake told as one."""
        return findings

    def of_term(self, comparison: Comparison, finding: Finding, name: str, term: Node) -> Finding:
        """The finding on a loss term that only one side has, with the edits that might mend it."""
        return finding

    def of_stored_state(self, aligned: AlignedPass, names: Sequence[str]) -> Mapping[Finding, Sequence[str]]:
        """Why a pass leaves other values in these weights of the port: each finding, and the weights it is about."""
        return {}

    def of_gradients(self, backward: Backward, mismatches: list[GradientMismatch], tolerance: float) -> list[Finding]:
        return []

    def notes(self, aligned: AlignedPass) -> list[Finding]:
        """Where the port computes the same function in another way."""
        return []
