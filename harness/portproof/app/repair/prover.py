"""Trying each finding's edits on a draft of the port. Only a fresh run of the real code proves one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from portproof.app.repair import progress
from portproof.ir.place import Place
from portproof.report.assemble import readable
from portproof.report.finding import Finding
from portproof.report.report import Report
from portproof.source.draft import Draft
from portproof.source.edits import Candidate, Edit, EditError, Remove, Replace, SetArgument
from portproof.source.variations import numbers_in, variations

_MOST_ROUNDS = 12


class Screen(Protocol):
    """A quick look at the port in force, to tell which of many guesses deserve a whole run."""

    def is_promising(self) -> bool: ...


@dataclass(frozen=True)
class Attempt:
    """One whole run."""

    report: Report
    screen: Callable[[Finding], Screen | None] | None = None
    cost: int = 1  # of a run, in runs of a small model


@dataclass(frozen=True)
class Effort:
    """Counts, and not seconds, so that two runs give the same report."""

    runs: int  # for one finding's own edits
    screened: int  # of its guesses
    unscreened: int  # of its guesses, where there is no screen
    in_all: int  # whole runs in one round

    def at_cost(self, cost: int) -> Effort:
        runs, in_all = max(2, self.runs // cost), max(self.runs, self.in_all // cost)
        return Effort(runs, self.screened // cost, self.unscreened // cost, in_all)


TO_CONFIRM, TO_MEND = Effort(4, 200, 2, 30), Effort(8, 500, 10, 200)


@dataclass(frozen=True)
class Repair:
    draft: Draft
    mended: tuple[Finding, ...]  # each with its diff
    report: Report  # on the draft


class Prover:
    def __init__(self, run: Callable[[], Attempt], seconds: float, show: Callable[[str], None]) -> None:
        self._run, self.show = run, show
        self._limit = 60 + 5 * seconds  # an edit may make a loop endless
        self._attempts: dict[object, Attempt | None] = {}

    def confirmed(self, first: Attempt, draft: Draft) -> Report:
        """The report, with a diff under each finding that an edit mends."""
        trials = _Round(self, draft, first, TO_CONFIRM.at_cost(first.cost), takes_help=False)
        trials.try_proposed()
        trials.try_guesses()
        kept = (finding for finding in first.report.findings if not trials.has_followed(finding))
        return replace(first.report, findings=tuple(trials.mended.get(id(finding), finding) for finding in kept))

    def repaired(self, attempt: Attempt, draft: Draft) -> Repair:
        """Round after round, since one fault can hide another."""
        mended: list[Finding] = []
        for _ in range(_MOST_ROUNDS):
            trials = _Round(self, draft, attempt, TO_MEND.at_cost(attempt.cost), takes_help=True)
            trials.try_proposed()
            if not trials.edits:
                trials.try_guesses()
            if not trials.edits:
                break
            mended += trials.mended.values()
            draft, attempt = draft.edited(trials.edits), trials.latest
        return Repair(draft, tuple(mended), attempt.report)

    def attempt(self, draft: Draft, what: str) -> Attempt | None:
        if (key := draft.key) in self._attempts:
            return self._attempts[key]
        self.show(f"Trying an edit for {what}")
        attempt = self.guarded(draft, self._run)
        self._attempts[key] = attempt and Attempt(attempt.report, cost=attempt.cost)  # a screen holds a model
        return attempt

    def guarded(self, draft: Draft, work: Callable[[], Any]) -> Any:
        """None if the edited port raises or hangs: that only speaks against the edit."""
        try:
            with draft.in_force(), _within(self._limit):
                return work()
        except (Exception, _TooLong):
            return None


class _Round:
    """The findings of one report. All their edits refer to one text, so that those kept can be made together."""

    def __init__(self, prover: Prover, draft: Draft, first: Attempt, effort: Effort, takes_help: bool) -> None:
        self._prover, self._draft, self._effort, self._takes_help = prover, draft, effort, takes_help
        self._findings = progress.failing(first.report)
        self._runs_left = effort.in_all
        self.latest = first
        self.edits: list[Edit] = []
        self.mended: dict[int, Finding] = {}  # by the finding's id

    def try_proposed(self) -> None:
        proposed = [(each, list(self._applicable(_own(each, guesses=False)))) for each in self._findings]
        firsts = [(finding, candidates[0]) for finding, candidates in proposed if candidates]
        if len(firsts) > 1 and self._keeps(firsts):
            return
        for finding, candidates in proposed:
            any(self._keeps([(finding, each)]) for each in candidates[: self._effort.runs] if self._is_open(finding))

    def try_guesses(self) -> None:
        for finding in filter(self._is_open, self._findings):
            make = self.latest.screen
            screen = self._prover.guarded(self._with([]), functools.partial(make, finding)) if make else None
            guesses = self._prover.guarded(self._draft, functools.partial(self._guesses, finding)) or []
            chosen: Iterable[Candidate]
            if screen is None:
                chosen = itertools.islice(self._applicable(guesses), self._effort.unscreened)
            else:
                chosen = self._promising(screen, guesses[: self._effort.screened], finding.cause)
            if not any(self._keeps([(finding, each)]) for each in chosen):
                # Behind a second fault, the right edit does not show in the outputs.
                own = itertools.islice(self._applicable(_own(finding, guesses=True)), 2)
                any(self._keeps([(finding, each)]) for each in own if len(self._findings) > 1 or screen is None)

    def _guesses(self, finding: Finding) -> list[Candidate]:
        places = [
            replace(place, file=str(self._draft.folder / place.file)) for place in finding.where if not place.library
        ]
        written = [number for place in finding.reference_where for number in numbers_in(place.source)]
        varied = variations(places, list(dict.fromkeys([*finding.numbers, *written]))[:12], finding.cause)
        return sorted([*_own(finding, guesses=True), *varied], key=lambda each: each.doubt or 0)

    def _promising(self, screen: Screen, guesses: Iterable[Candidate], what: str) -> Iterator[Candidate]:
        self._prover.show(f"Looking for an edit for {what}")
        passing = (each for each, draft in self._drafts(guesses) if self._prover.guarded(draft, screen.is_promising))
        return itertools.islice(passing, self._effort.runs)

    def has_followed(self, finding: Finding) -> bool:
        """Whether the edits for other findings mended it too, so that it was no mistake of its own."""
        is_gone = id(finding) not in self.mended and progress.is_settled(finding, self.latest.report)
        return finding in self._findings and bool(self.edits) and is_gone

    def _is_open(self, finding: Finding) -> bool:
        is_open = id(finding) not in self.mended and progress.is_open(finding, self.latest.report)
        return is_open and self._runs_left > 0

    def _with(self, edits: Sequence[Edit]) -> Draft:
        return self._draft.edited((*self.edits, *edits))

    def _applicable(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        return (candidate for candidate, _ in self._drafts(candidates))

    def _drafts(self, candidates: Iterable[Candidate]) -> Iterator[tuple[Candidate, Draft]]:
        """Those that apply and change something, each result once."""
        seen = {self._with([]).key}
        for candidate in candidates:
            try:
                draft = self._with(candidate.edits)
            except EditError:
                continue
            if draft.key not in seen:
                seen.add(draft.key)
                yield candidate, draft

    def _keeps(self, chosen: Sequence[tuple[Finding, Candidate]]) -> bool:
        edits = [edit for _, candidate in chosen for edit in candidate.edits]
        self._runs_left -= 1
        try:
            attempt = self._prover.attempt(self._with(edits), chosen[0][0].cause)
        except EditError:
            return False
        if attempt is None:
            return False
        before, after = self.latest.report, attempt.report
        # `fix` may go on from an edit that trades one error for another; `compare` would have to call it confirmed.
        if not self._takes_help and any(progress.only_moves(finding, before, after) for finding, _ in chosen):
            return False
        if all(progress.mends(finding, before, after) for finding, _ in chosen):
            self.mended |= {id(finding): self._proved(finding, candidate, after) for finding, candidate in chosen}
        elif not (self._takes_help and len(chosen) == 1 and progress.helps(before, after)):
            return False
        self.edits += edits
        self.latest = attempt
        return True

    def _proved(self, finding: Finding, candidate: Candidate, after: Report) -> Finding:
        entries = [entry for entry in after.ledger if entry.key in finding.explains and entry.error is not None]
        left = max((entry.error or 0.0 for entry in entries), default=None)
        is_measured = all(entry.status == "agrees" for entry in entries) and finding.error is not None
        return replace(
            finding,
            fix=candidate.words or finding.fix,
            confirmed=True,
            where=self._led_by(candidate, finding.where),
            diff=self._draft.edited(candidate.edits).diff(self._draft, context=1),
            error_after_fix=left if is_measured else None,
        )

    def _led_by(self, candidate: Candidate, where: tuple[Place, ...]) -> tuple[Place, ...]:
        """The line whose change mends a finding is the line to edit, wherever the difference showed."""
        changed = [edit.at for edit in candidate.edits if isinstance(edit, SetArgument | Replace | Remove)]
        with self._draft.in_force():
            lines = readable(changed, self._draft.folder.resolve())
        shown = {(place.file, place.line) for place in where[:3]}
        return (*lines[:1], *where) if shown.isdisjoint((place.file, place.line) for place in lines) else where


def _own(finding: Finding, guesses: bool) -> list[Candidate]:
    return [each for each in finding.candidates if (each.doubt is not None) == guesses]


class _TooLong(BaseException):
    """No Exception, which the user's code might catch."""


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: Any) -> None:
        raise _TooLong

    started, handler = time.monotonic(), signal.signal(signal.SIGALRM, interrupt)
    left, interval = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        signal.setitimer(signal.ITIMER_REAL, left and max(left - (time.monotonic() - started), 1e-3), interval)
