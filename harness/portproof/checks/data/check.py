"""Do the same samples, with the same labels, reach the model in the same form? In training, and in validation."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from portproof.checks.comparison import Comparison
from portproof.checks.data import causes, lines
from portproof.checks.data.causes import Reason
from portproof.checks.data.pictures import batch_view
from portproof.checks.data.samples import Both, agreement, both_sides, is_steady
from portproof.frontends.script.history import WATCH_LONGER, History, Lines, RecordedBatches, RecordedPhase
from portproof.frontends.script.pairing import PhasePair
from portproof.frontends.script.port import ScriptPort
from portproof.ledger.ledger import Obligation
from portproof.report.finding import Finding, Outcome, Severity
from portproof.source.edits import Edit, SetArgument
from portproof_shared.scripts.script import mentioned

CHECK = "data"


@dataclass(frozen=True)
class _Use:
    """One loss's batches, in training or in validation."""

    pair: PhasePair
    name: str
    prefix: str

    @property
    def streams(self) -> tuple[RecordedBatches, RecordedBatches]:
        return getattr(self.pair.port, self.name), getattr(self.pair.reference, self.name)

    @property
    def slots(self) -> list[int]:
        """The port's positions of the tensors that both sides have in these batches, inputs first."""
        port, reference = self.streams
        found = [
            at
            for at, form in self.pair.forms.items()
            if not any(
                s.carried or s.is_state for s in (self.pair.port.slots[at], self.pair.reference.slots[form.source])
            )
            if port.batches and all(batch[at] is not None for batch in port.batches)
            if reference.batches and all(batch[form.source] is not None for batch in reference.batches)
        ]
        # Previews are drawn from noise of the script's own choosing.
        is_noise = [
            self.name == "validation" and not self.has_targets and self.pair.port.slots[at].first.ndim < 3
            for at in found
        ]
        found = [at for at, noise in zip(found, is_noise, strict=True) if not noise]
        return found if found and not self.pair.port.slots[found[0]].is_target else []

    @property
    def has_targets(self) -> bool:
        return any(slot.is_target for slot in self.pair.reference.slots)

    def subject(self, at: int) -> str:
        return f"{self.pair.reference.names[self.pair.forms[at].source]}, {self.name}"


def _uses(port: ScriptPort) -> Iterator[_Use]:
    for number, pair in enumerate(port.pairs, 1):
        yield from (_Use(pair, name, f"loss {number} " * (len(port.pairs) > 1)) for name in ("training", "validation"))


def declare(comparison: Comparison) -> None:
    ledger, port = comparison.ledger, cast(ScriptPort, comparison.port)
    for use in _uses(port):
        for at in use.slots:
            ledger.owe(CHECK, use.subject(at))
        if use.name == "training":
            ledger.owe(CHECK, f"{use.prefix}batch size")
            ledger.owe(CHECK, f"{use.prefix}order of the samples")
        elif sum(bool(stream.batches) for stream in use.streams) == 1:
            side, steps = ("port", port.reference) if use.streams[0].batches else ("reference", port.history)
            reason = (
                f"Only the {side} was seen to validate; the other did not in {len(steps.order)} steps. {WATCH_LONGER}"
            )
            ledger.skip(CHECK, f"{use.prefix}validation", reason)


def check(comparison: Comparison) -> Outcome:
    state = _Check(comparison)
    for use in _uses(state.port):
        state.compare(use)
    return replace(state.outcome, findings=list(state.findings.values()))


class _Check:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.ledger, self.port = comparison, comparison.ledger, cast(ScriptPort, comparison.port)
        self.outcome = Outcome()
        self.findings: dict[Any, Finding] = {}  # one mistake shows in every batch that passes through it

    def compare(self, use: _Use) -> None:
        sets: dict[int, Both] = {}
        first: Both | None = None
        for at in use.slots:
            both = sets[at] = self._samples(use, at)
            owed = self.ledger.owe(CHECK, use.subject(at))
            if not use.pair.port.slots[at].is_target:
                mended = self._compare_samples(use, at, both, owed)
                if both.is_picture and self.comparison.options.pictures:
                    self.outcome.samples.append(batch_view(use.subject(at), both, mended or both))
                if at == use.slots[0]:
                    first = mended
                elif first and mended:
                    self._compare_pairing(use, at, first, mended, owed)
            elif first is None:
                owed.leave("The samples differ, so their labels can't be matched.")
                owed.follows |= self.comparison.differing(CHECK)
            elif mended := (
                self._compare_samples(use, at, both, owed) if both.is_picture or not _same_shape(both) else both
            ):
                self._compare_pairing(use, at, first, mended, owed)
        if use.name == "training":
            self._compare_batch_size(use)
            self._compare_order(use, list(sets.values()))

    def _samples(self, use: _Use, at: int) -> Both:
        form = use.pair.forms[at]
        shapes = use.pair.port.shapes(at), use.pair.reference.shapes(form.source)
        is_padded = any(len({shape[1:] for shape in side}) > 1 for side in shapes)
        both = both_sides(*use.streams, at, form, self.comparison.options.seed, is_padded)
        assert both is not None
        if (
            use.name == "validation"
            and _epoch_sizes(use, self.port)
            == [len(both.port.values), len(both.reference.values)]
            == [len(both.port.values)] * 2
        ):
            return Both(replace(both.port, is_whole_set=True), replace(both.reference, is_whole_set=True), both.seed)
        return both

    def _compare_samples(self, use: _Use, at: int, both: Both, owed: Obligation) -> Both | None:
        """The samples with the port's put right, if they can be."""
        if not _same_shape(both):
            shapes = [
                side.slots[position].first.shape[1:]
                for side, position in ((use.pair.port, at), (use.pair.reference, use.pair.forms[at].source))
            ]
            if use.pair.forms[at].fits and use.name == "training":
                owed.leave(f"Large samples of shapes {shapes[0]} and {shapes[1]} can't be compared.")
                return None
            ours, theirs = (
                shapes if use.name == "training" else [side.values.shape[1:] for side in (both.port, both.reference)]
            )
            message = f"A sample has the shape {ours} in the port, and {theirs} in the reference."
            self._report(
                use,
                at,
                Reason("crop" if both.is_picture else "dataset", message, "Give samples the reference's size.", "size"),
                owed,
            )
            return None
        if both.differ and all(map(_acts, (use.pair.port, use.pair.reference))):
            owed.leave(
                "Both scripts gather their samples by acting, so two runs of either would differ too. To compare the "
                "rest of the data, give both the same recorded steps."
            )
            return None
        reasons = causes.by_undoing(both) if both.differ else list(filter(None, [causes.slight_scaling(both)]))
        for reason in reasons:
            self._report(use, at, reason, owed, "warning" if reason.cause == "framework" else "error")
        if reasons or not both.differ:
            owed.hold(0.0, 0.0)
            return reasons[-1].mended if reasons else both
        if both.tolerance == 0.25 and mentioned(r"(list|enumerate)\(set\("):
            owed.leave("The tokens differ, but the port numbers them in a set's order. Sort that on both sides.")
            return None
        sizes = _epoch_sizes(use, self.port)
        is_covered = (
            both.port.recur or both.reference.recur or any(size and size <= len(both.port.values) for size in sizes)
        )
        if not is_covered and not all(
            is_steady(side, both.tolerance, both.seed) for side in (both.port, both.reference)
        ):
            owed.leave(f"The first samples differ, but they may be other parts of one data set. {WATCH_LONGER}")
            return None
        batch = max(len(stream.batches[0][0]) for stream in use.streams if stream.batches[0][0] is not None)
        reason = causes.by_content(both, abs(sizes[0] - sizes[1]) < batch if sizes[0] and sizes[1] else None)
        # What a script calls its model on outside training is not always meant as its validation set.
        is_doubtful = (
            use.name == "validation" and reason.cause == "dataset" and (len(both.matches[0]) or not use.has_targets)
        )
        self._report(use, at, reason, owed, "warning" if is_doubtful else "error")
        return both if reason.cause == "dataset" and len(both.matches[0]) >= 8 else None

    def _compare_pairing(self, use: _Use, at: int, inputs: Both, others: Both, owed: Obligation) -> None:
        rates = agreement(inputs, others)
        if rates is None:
            owed.hold(0.0, 0.0)
            return
        is_target = use.pair.port.slots[at].is_target
        what = "label" if is_target else "second input"
        message = (
            f"The two sides give a sample other {what}s. Like samples have the same {what} {rates[0]:.0%} of the time "
            f"within a side, and {rates[1]:.0%} of the time across the two."
        )
        fix = f"Give each sample the {what} that the reference gives it: check the order of the classes, and any shift."
        self._report(
            use,
            at,
            Reason("labels" if is_target else "dataset", message, fix, "labels" if is_target else "files"),
            owed,
        )

    def _compare_batch_size(self, use: _Use) -> None:
        owed, at = self.ledger.owe(CHECK, f"{use.prefix}batch size"), next(iter(use.slots), None)
        lone = set(range(len(use.pair.port.slots))) - {*use.pair.forms, *use.pair.derived}
        if at is None or any(
            not (
                use.pair.port.slots[each].is_target
                or use.pair.port.slots[each].is_state
                or use.pair.port.is_constant(each)
            )
            for each in lone
        ):
            owed.leave("An input of the port's is like none of the reference's.")
            return
        port, reference = use.pair.port, use.pair.reference
        ours = _batch_size(port, at, use.pair.forms[at].axes.index(0))
        theirs = _batch_size(reference, use.pair.forms[at].source, 0)
        if not owed.compare(ours, theirs):
            message = f"Each update takes {ours} samples in the port, and {theirs} in the reference."
            reason = Reason("batch-size", message, f"Take {theirs} samples to an update.", "batch")
            edits = [
                SetArgument(each, "batch_size", str(theirs // port.repeats), 1)
                for each in use.streams[0].lines.loader[:1]
            ]
            self._report(use, at, reason, owed, edits=edits)

    def _compare_order(self, use: _Use, sets: list[Both]) -> None:
        owed = self.ledger.owe(CHECK, f"{use.prefix}order of the samples")
        if not sets:
            owed.leave("No input of the port's is like one of the reference's.")
            return
        ours, theirs = (
            next(filter(None, (getattr(each, side).period() for each in sets)), None) for side in ("port", "reference")
        )
        shuffled = sets[0].reference if ours else sets[0].port
        period, batch = ours or theirs or 0, len(use.pair.reference.slots[0].first)
        if bool(ours) == bool(theirs) or period <= batch:
            owed.hold(0.0, 0.0)
        elif len(shuffled.values) < 1.5 * period:
            owed.leave(f"One side keeps its order, and the other was not seen for two epochs. {WATCH_LONGER}")
        else:
            fixed, other = ("port", "reference") if ours else ("reference", "port")
            message = (
                f"The {fixed} goes through its {period} samples in the same order each time; the {other} shuffles them."
            )
            reason = Reason(
                "shuffle", message, "Shuffle for each epoch." if ours else "Keep the samples in order.", "order"
            )
            edits = [SetArgument(each, "shuffle", str(bool(ours)), 2) for each in use.streams[0].lines.loader[:1]]
            self._report(use, use.slots[0], reason, owed, edits=edits)

    def _report(
        self,
        use: _Use,
        at: int,
        reason: Reason,
        owed: Obligation,
        severity: Severity = "error",
        edits: Sequence[Edit] = (),
    ) -> None:
        owed.hold(0.0 if owed.differs else 1.0, 0.0)
        if (key := (reason.cause, severity)) not in self.findings:
            is_validation = use.name == "validation"
            own: Lines = use.streams[0].lines if is_validation else use.pair.port.slots[at].lines
            where = lines.blamed(own, reason.topic, self.port.files, loader_first=is_validation)
            theirs = use.pair.reference.slots[use.pair.forms[at].source].lines
            finding = Finding(
                reason.cause, severity, CHECK, f"In validation: {reason.message}" if is_validation else reason.message,
                reason.fix, confirmed=True, where=where,
                reference_where=lines.blamed(theirs, reason.topic, self.port.reference.files)[:3],
            )  # fmt: skip
            for edit in edits or lines.edits(reason, where):
                finding = finding.proposing(edit)
            self.findings[key] = finding
        self.findings[key] = self.findings[key].explaining(owed)


def _same_shape(both: Both) -> bool:
    return both.port.values.shape[1:] == both.reference.values.shape[1:]


def _acts(phase: RecordedPhase) -> bool:
    """Whether the model is shown single samples between most updates and then trained on them, as an agent is."""
    at = next(at for at, slot in enumerate(phase.slots) if not slot.is_target)
    calls = zip(phase.validation.batches, phase.validation.steps, strict=True)
    shown = [(each, step) for batch, step in calls if (each := batch[at]) is not None and len(each) == 1]
    steps = {step for _, step in shown}
    trained = {sample.tobytes() for batch in phase.training.batches for sample in np.asarray(batch[at])}
    is_frequent = len(steps) > 1 and 2 * len(steps) > max(steps)
    return is_frequent and any(each.tobytes() in trained for each, _ in shown)


def _batch_size(phase: RecordedPhase, at: int, axis: int) -> int:
    sizes = [batch[at].shape[axis] for batch in phase.training.batches]  # type: ignore[union-attr]
    return max(size for size in sizes if sizes.count(size) >= sizes.count(statistics.mode(sizes)) / 2) * phase.repeats


def _epoch_sizes(use: _Use, port: ScriptPort) -> list[int | None]:
    """In samples, on each side, where the first epoch or round of validation was seen to its end."""

    def size(stream: RecordedBatches, history: History, at: int, axis: int) -> int | None:
        end = stream.steps[0] + 1 if use.name == "validation" else next(iter(history.epochs), None)
        if end is None or (stream.is_full and stream.steps[-1] < end):
            return None
        early = [batch[at] for batch, step in zip(stream.batches, stream.steps, strict=True) if step < end]
        return sum(each.shape[axis] for each in early if each is not None)

    at = use.slots[0]
    form = use.pair.forms[at]
    return [
        size(use.streams[0], port.history, at, form.axes.index(0)),
        size(use.streams[1], port.reference, form.source, 0),
    ]
