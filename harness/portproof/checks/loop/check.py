"""Which optimizer steps when, at what rate, in which mode, on which gradients; and what follows the weights."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from portproof.checks.comparison import Comparison
from portproof.checks.loop import lines, rates
from portproof.frontends.script.history import WATCH_LONGER, Average, History, RecordedPhase
from portproof.frontends.script.pairing import PhasePair
from portproof.frontends.script.port import ScriptPort
from portproof.ir.place import Place
from portproof.observe.events.order import order_findings
from portproof.report.finding import Finding, Outcome, Severity
from portproof.source.edits import Edit, Insert, Replace
from portproof_shared.ownership import short_name

CHECK = "loop"
_ORDER, _CLEARING, _PLATEAU = "order of the updates", "clearing of gradients", "rate on a plateau"
_OF_EACH_LOSS = (
    "learning rate",
    "mode in training",
    "mode in validation",
    "moving averages",
    "later steps are like the first",
)


def _subjects(port: ScriptPort) -> Iterator[tuple[PhasePair, list[str]]]:
    for number, pair in enumerate(port.pairs, 1):
        yield pair, [subject + f", loss {number}" * (len(port.pairs) > 1) for subject in _OF_EACH_LOSS]


def declare(comparison: Comparison) -> None:
    ledger, port = comparison.ledger, cast(ScriptPort, comparison.port)
    for subject in (
        [_ORDER] * (len(port.pairs) > 1)
        + [_CLEARING]
        + [_PLATEAU] * bool(port.history.plateau or port.reference.plateau)
    ):
        ledger.owe(CHECK, subject)
    for pair, subjects in _subjects(port):
        validates = pair.port.validation.batches and pair.reference.validation.batches
        for subject in (each for each in subjects if validates or "validation" not in each):
            ledger.owe(CHECK, subject)
    for side, history in (("reference", port.reference), ("port", port.history)):
        if history.has_epochs and not history.epochs and not history.ended:
            ledger.owe(CHECK, "the end of an epoch").leave(
                f"The {side} did not finish an epoch in the {len(history.order)} steps that were watched, so "
                f"validation, shuffling and changes of rate by the epoch were not reached. {WATCH_LONGER}"
            )


def check(comparison: Comparison) -> Outcome:
    ledger, port, outcome = comparison.ledger, cast(ScriptPort, comparison.port), Outcome()
    if len(port.pairs) > 1:
        outcome.observed(ledger.owe(CHECK, _ORDER), _cadence(port))
    names = {id(port.tensor(name)): name for name in port.built}
    cleared = [each for each in order_findings(port.watch.log, names, CHECK) if each.cause == "zero-grad"]
    outcome.observed(ledger.owe(CHECK, _CLEARING), cleared[:1])
    if port.history.plateau or port.reference.plateau:
        outcome.observed(ledger.owe(CHECK, _PLATEAU), rates.plateau_findings(port))
    for pair, (rate, training, validation, averages, regular) in _subjects(port):
        _compare_rates(comparison, port, pair, rate, outcome)
        outcome.observed(ledger.owe(CHECK, training), _mode_in_training(pair))
        if pair.port.validation.batches and pair.reference.validation.batches:
            outcome.observed(ledger.owe(CHECK, validation), _mode_in_validation(pair))
        cadence = [each for each in outcome.findings if each.cause == "cadence"]
        if cadence and any(_averages(port, pair)) and not any(_averages(port, pair, timed=False)):
            ledger.owe(CHECK, averages).leave("The averages move alike, but at other steps.")
            ledger.owe(CHECK, averages).follows |= set(cadence[0].explains)
        else:
            outcome.observed(ledger.owe(CHECK, averages), _averages(port, pair))
        if any(not each.shares for each in pair.reference.averages):
            reason = f"A copy of the weights that the reference's loss reads was not seen to be renewed. {WATCH_LONGER}"
            ledger.skip(CHECK, f"{averages}, after step {len(pair.reference.modes)}", reason)
        ledger.owe(CHECK, regular).hold(0.0, 0.0)
        for side, phase in (("reference", pair.reference), ("port", pair.port)):
            states = dict.fromkeys(
                ["carries a state over from the step before"] * any(s.is_state for s in phase.slots), ()
            )
            for what, places in {**phase.irregular, **states}.items():
                at = "".join(
                    f" ({short_name(each.file, str(comparison.project.folder))}:{each.line})" for each in places[:1]
                )
                ledger.owe(CHECK, regular).leave(
                    f"In later steps the {side} {what}{at}. Only its first step was compared."
                )
    outcome.remarks.append(
        f"The reference was watched for {len(port.reference.order)} steps, and the port for {len(port.history.order)}."
    )
    return replace(outcome, findings=_folded(outcome.findings))


def _folded(findings: Sequence[Finding]) -> list[Finding]:
    kept: dict[object, Finding] = {}
    for finding in findings:
        # One network in the wrong mode shows in each loss that runs it.
        key = finding.cause, finding.message if finding.cause == "mode" else finding.where[:1]
        first = kept.setdefault(key, finding)
        kept[key] = replace(first, explains=tuple(dict.fromkeys((*first.explains, *finding.explains))))
    return list(kept.values())


def _compare_rates(comparison: Comparison, port: ScriptPort, pair: PhasePair, subject: str, outcome: Outcome) -> None:
    owed = comparison.ledger.owe(CHECK, subject)
    earlier = [
        each for each in (*comparison.findings, *outcome.findings) if each.cause in ("batch-size", "dataset", "cadence")
    ]
    for group in list(rates.group_pairs(comparison, port, pair)):
        for finding in rates.compare(comparison, port, group, owed):
            if earlier and finding.cause == "schedule" and port.history.epochs:
                owed.follows |= {key for each in earlier for key in each.explains}
            else:
                outcome.findings.append(finding.explaining(owed))
        # The rate is judged here, so `updates` is given the reference's, and judges the rest.
        group.optimizer.param_groups[group.index]["lr"] = group.reference.held


def _cadence(port: ScriptPort) -> Iterator[Finding]:
    def runs(history: History, phases: list[RecordedPhase]) -> list[int]:
        """How many times running each loss usually steps; 0 for one that does not take its turn each round."""
        order = [phases.index(history.phases[at]) for at in history.order]
        found = [(number, len(list(run))) for number, run in itertools.groupby(order)][1:-1]
        lengths = [[length for each, length in found if each == number] for number in range(len(phases))]
        return [statistics.mode(each) if len(each) >= max(map(len, lengths)) - 1 and each else 0 for each in lengths]

    sides = [
        (port.history, [pair.port for pair in port.pairs]),
        (port.reference, [pair.reference for pair in port.pairs]),
    ]
    ours, theirs = (runs(*side) for side in sides)
    count = min(len(history.order) for history, _ in sides)
    totals = [[history.order[:count].count(history.phases.index(each)) for each in phases] for history, phases in sides]
    is_close = all(abs(mine - other) <= max(*ours, *theirs, 0.15 * other) for mine, other in zip(*totals, strict=True))
    if ours == theirs and is_close:
        return
    at = next((at for at, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1]), 0)
    pair = port.pairs[at]
    message = (
        f"The optimizers take their turns otherwise. Of the first {count} updates, the one that steps on "
        f"line {pair.port.step[0].line} makes {totals[0][at]} in the port, and its counterpart "
        f"{totals[1][at]} in the reference."
    )
    does = [" : ".join(str(each or "some") for each in side) + " updates in turn" for side in (ours, theirs)]
    around = [block for each in (pair, *port.pairs) for block in lines.blocks(each.port.step[0])[:1]]
    # What only one of the optimizers is in comes before the loop that they share.
    shared = set.intersection(*(set(lines.blocks(each.port.step[0])) for each in port.pairs))
    blocks = sorted(dict.fromkeys(around), key=shared.__contains__)
    finding = Finding(
        "cadence", "error", CHECK, message, f"Step the optimizers as the reference does: {does[1]}.", confirmed=True,
        where=tuple(dict.fromkeys((*blocks[:2], *pair.port.step[:1]))),
        reference_where=(*lines.blocks(pair.reference.step[0])[:1], *pair.reference.step[:1]),
        port_does=does[0], reference_does=does[1],
    )  # fmt: skip
    for block in (each for each in blocks if each not in shared):
        for edit in lines.periods(block, max(theirs)):
            finding = finding.proposing(edit)
    yield finding


def _mode_in_training(pair: PhasePair) -> Iterator[Finding]:
    """The first step's mode is the one in which the forward pass is compared."""
    ours, theirs = pair.port.modes, pair.reference.modes
    changed = next((step for step, mode in enumerate(ours) if mode != ours[0]), None)
    if changed is not None and len(set(theirs)) == 1:
        calls = tuple(
            dict.fromkeys(call for slot in pair.port.slots if not slot.is_target for call in slot.lines.called_at[:1])
        )
        now, call = ("training", "eval") if (ours[changed] or 0) > (ours[0] or 0) else ("evaluation", "train")
        message = (
            f"From step {changed + 1} on, the port trains with layers in {now} mode. The reference keeps to one mode."
        )
        finding = Finding(
            "mode", "error", CHECK, message, f"Call model.{call}() again after each validation.", confirmed=True,
            where=(*calls[:1], *pair.port.validation.lines.called_at[:2]),
        )  # fmt: skip
        yield _switching(finding, calls, call)


def _mode_in_validation(pair: PhasePair) -> Iterator[Finding]:
    ours, theirs = set(pair.port.validation.modes), set(pair.reference.validation.modes)
    if None not in ours | theirs and ours != theirs and len(theirs) == 1:
        calls = pair.port.validation.lines.called_at
        does, call = (("evaluation", "training"), "train") if theirs == {True} else (("training", "evaluation"), "eval")
        finding = Finding(
            "mode", "error", CHECK, f"The port validates in {does[0]} mode, and the reference in {does[1]} mode.",
            f"Call model.{call}() before validation, and model.train() after it.", confirmed=True, where=calls[:3],
            reference_where=pair.reference.validation.lines.taken_at[:1],
        )  # fmt: skip
        yield _switching(finding, calls[:1], call)


def _switching(finding: Finding, calls: Sequence[Place], method: str) -> Finding:
    for call in calls[:2]:
        finding = finding.proposing(Insert(call, f"$callee.{method}()", outside=1)).proposing(
            Insert(call, f"$callee.{method}()")
        )
    return finding


def _averages(port: ScriptPort, pair: PhasePair, timed: bool = True) -> Iterator[Finding]:
    count = min(len(pair.port.modes), len(pair.reference.modes))
    ours, theirs = (
        {each: pace for each in side.averages if (pace := _pace(each, count))} for side in (pair.port, pair.reference)
    )

    def is_in(pace: tuple[float, int], others: dict[Average, tuple[float, int]]) -> bool:
        return any(
            math.isclose(pace[0], share, rel_tol=0.05) and (abs(pace[1] - period) <= (period > 20) or not timed)
            for share, period in others.values()
        )

    lacking = [pace for pace in theirs.values() if not is_in(pace, ours)]
    extra = [each for each, pace in ours.items() if not is_in(pace, theirs)]
    if not lacking and not extra:
        return
    does = _in_words(ours[extra[0]] if extra else None), _in_words(lacking[0] if lacking else None)
    fix = (
        f"After the optimizer's step, move each copy with copy.lerp_(weight, {lacking[0][0]:.4g})."
        if lacking
        else "Leave it out, unless it is meant."
    )
    severity: Severity = "error" if lacking or extra[0].is_read else "warning"
    # A missing average belongs beside those of the other networks.
    moves = extra[0].places if extra else [at for each in port.pairs for one in each.port.averages for at in one.places]
    where = [*moves[:1], *(block for at in moves[:1] for block in lines.blocks(at)[:2])]
    edits: list[Sequence[Edit]] = []
    if lacking and extra:
        share, right, tests = ours[extra[0]][0], lacking[0], [at for each in moves for at in lines.conditions(each)]
        if math.isclose(share, right[0], rel_tol=0.05):
            where[1:] = tests
            edits = [[edit] for block in tests for edit in lines.periods(block, right[1])]
        else:
            changes = _shares(port.files, share, right[0])
            near = [each for each in changes if any(each.at.line == at.line for at in moves)]
            where[1:], edits = (
                [*(each.at for each in changes if not near), *tests],
                [near] if near else [[each] for each in changes],
            )
    finding = Finding(
        "averaging", severity, CHECK, f"The port {does[0]}; the reference {does[1]}.", fix,
        confirmed=True, where=tuple(dict.fromkeys((*where[:3], *moves[1:2], *pair.port.step[:1]))),
        reference_where=pair.reference.step[:1], port_does=does[0], reference_does=does[1],
    )  # fmt: skip
    for each in edits:
        finding = finding.proposing(*each)
    yield finding


def _pace(average: Average, count: int) -> tuple[float, int] | None:
    """The share of the gap that one move closes, and the steps between two. Late in the run, past any ramp."""
    moves = [step for step in sorted(average.shares) if step < count]
    late = [average.shares[step] for step in moves if step >= count / 2] or [average.shares[step] for step in moves]
    shares = [share for share, error in late if error < 0.02 * share]
    period = min((after - before for before, after in itertools.pairwise(moves)), default=max(moves, default=0))
    return (statistics.median(shares), period) if shares else None


def _in_words(pace: tuple[float, int] | None) -> str:
    if pace is None:
        return "keeps no such average of the weights"
    when = "at each step" if pace[1] == 1 else f"every {pace[1]} steps"
    return (
        f"copies the weights {when}"
        if pace[0] > 0.9995
        else f"moves a copy of the weights {pace[0]:.3g} of the way to them {when}"
    )


def _shares(files: Sequence[str], share: float, right: float) -> list[Replace]:
    """The script may spell the share, the decay or both."""
    right = float(f"{right:.3g}")
    return [
        Replace(place, f"{new:.6g}")
        for old, new in ((share, right), (1 - share, 1 - right))
        for place in lines.spelling(files, old, 0.02 * min(share, 1 - share))
    ]
