"""The pipeline as the prover runs it: again and again, against one recording of the reference."""

from __future__ import annotations

import functools
import time
from dataclasses import replace

from portproof.app import pipeline
from portproof.app.repair import progress
from portproof.app.repair.ownership import editable
from portproof.app.repair.prover import Attempt, Prover, Repair
from portproof.app.repair.screen import screen_for
from portproof.frontends.trace.launch import Pending
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report.report import Report
from portproof.source.draft import Draft

_MOST_SCREENED = 5_000_000  # weights. A screen keeps one run's model alive during the next.


class Runs:
    def __init__(self, project: Project, options: Options, pending: Pending | None) -> None:
        self._project, self._options, self._pending = project, options, pending
        started = time.monotonic()
        self._first = self._attempt(options)
        quiet = replace(options, progress=lambda stage: None)
        self._prover = Prover(functools.partial(self._attempt, quiet), time.monotonic() - started, options.progress)

    def _attempt(self, options: Options) -> Attempt:
        comparison = pipeline.prepare(self._project, options, self._pending)
        report, size = pipeline.report_on(comparison), comparison.port.size
        is_screened = progress.failing(report) and size <= _MOST_SCREENED and not self._project.port.words
        # A small network that is unrolled over many steps is as slow to compare as a large one.
        nodes = sum(len(each.alignment.port.graph.nodes) for each in comparison.passes.aligned.values())
        cost = 1 + size // 300_000 + nodes // 1500
        return Attempt(report, functools.partial(screen_for, comparison) if is_screened else None, cost)

    def _draft(self) -> Draft:
        named = (place.file for finding in self._first.report.findings for place in finding.reference_where)
        return Draft(self._project.folder, editable(self._project, list(named)))

    def report(self) -> Report:
        """With a diff under each finding that an edit mends. A live or a saved model can't be built anew."""
        port = self._project.port
        if port.live is not None or port.saved or not progress.failing(self._first.report):
            return self._first.report
        return self._prover.confirmed(self._first, self._draft())

    def repair(self) -> Repair:
        return self._prover.repaired(self._first, self._draft())
