"""The losses check: the real totals, and every term alone on the reference's inputs."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from portproof.checks import stored_state
from portproof.checks.comparison import Comparison
from portproof.checks.judging import WEIGHTS, Judge, is_repeatable, observed_probe, tolerance_of, twin_follows
from portproof.checks.losses import gradients, one_sided, padding, table
from portproof.checks.passes import AlignedPass
from portproof.checks.real import RealRun, held
from portproof.checks.stored_state import StoredState
from portproof.errors import UserError
from portproof.frontends.reference import tensors
from portproof.ir.node import Node
from portproof.ir.reference import WeightSet
from portproof.ir.replay import Replay, ReplayError
from portproof.ledger.ledger import Obligation
from portproof.mapping.alignment import Leaves
from portproof.mapping.matching import ROUNDING, relative_error
from portproof.mapping.terms import Terms
from portproof.report.finding import MODEL_CHECKS, Outcome

CHECKS = ("losses", "gradients")
_SETS: tuple[WeightSet, ...] = ("probe", "built")


def declare(comparison: Comparison) -> None:
    ledger, reference = comparison.ledger, comparison.reference
    if reason := _not_asked_for(comparison):
        for check in CHECKS:
            ledger.skip(check, "", reason)
    elif reason := _obstacle(comparison):
        ledger.leave("losses", reason)
        ledger.leave("gradients", "The losses were not compared.")
    else:
        for which in _SETS:
            if reference.observed("losses", which):
                _owed(comparison, "total", which)
            else:
                ledger.skip("losses", f"total, {WEIGHTS[which]}", "The lock or the stored trace does not hold it.")
        for name in stored_state.written(comparison, "losses"):
            ledger.owe("losses", stored_state.subject(name))
        gradients.declare(comparison)


def _not_asked_for(comparison: Comparison) -> str:
    source = comparison.reference.losses_source
    if comparison.settings.port.inference:
        return "port.toml says that the port is for inference."
    if comparison.port.functions.has("losses") or source == "function":
        return ""
    if source:
        return "The reference is compiled; define losses() in port.py to compare its loss."
    return f"Neither side defines losses(). {comparison.reference.absent.get('losses', '')}".strip()


def _obstacle(comparison: Comparison) -> str:
    reference = comparison.reference
    if not comparison.port.functions.has("losses"):
        return "The reference defines losses(), and the port does not. Add it to port.py."
    if "losses" in reference.failed:
        return reference.failed["losses"]
    if reference.losses_source is None:
        why = reference.absent.get("losses", "")
        return f"The port has a loss, and the reference none. Add losses() to it, or compile its model. {why}".strip()
    if "losses" not in reference.passes:
        return reference.absent.get("losses", "The trace holds no losses. Record it again with every check.")
    return ""


def _owed(comparison: Comparison, term: str, which: WeightSet) -> Obligation:
    return comparison.ledger.owe("losses", f"{term}, {WEIGHTS[which]}")


def check(comparison: Comparison) -> Outcome:
    outcome, ledger, reference = Outcome(), comparison.ledger, comparison.reference
    if _not_asked_for(comparison) or _obstacle(comparison):
        return outcome
    aligned = comparison.passes.align("losses")
    sweep, terms = aligned.sweep, aligned.goals
    assert isinstance(terms, Terms)
    terms(sweep)
    observed = {which: found for which in _SETS if (found := reference.observed("losses", which))}
    if not is_repeatable(aligned.alignment, observed["probe"]):
        raise UserError("The reference's loss draws random numbers that portproof can't read, and so can't share.")
    judge = Judge(comparison, aligned, "losses")
    if judge.twin_follows:
        _one_sided(comparison, aligned, terms, outcome)
    else:
        terms.only_port, terms.only_reference = [], []
    stored_state.pair_by_trial(RealRun(comparison, "losses", "probe", observed["probe"]), aligned.alignment)
    runs = {which: RealRun(comparison, "losses", which, each) for which, each in observed.items()}
    runs["probe"] = gradients.real_run(comparison, observed["probe"], outcome.findings)

    measured = {which: list(_measured(run, aligned, terms)) for which, run in runs.items()}
    retold = functools.partial(comparison.diagnostician.of_terms, aligned) if not outcome.findings else list
    is_sure = judge.judge(measured, outcome, retold)
    StoredState(runs["probe"], "losses", ledger).explain(aligned, outcome)
    shares = gradients.check(runs["probe"], aligned, is_sure and judge.twin_follows, outcome)
    if (
        not comparison.differing(*MODEL_CHECKS)
        and not aligned.alignment.diagnoses
        and all(each.agrees for each in measured["probe"])
    ):
        _on_other_batches(comparison, aligned, terms, outcome)
    padding.allow_if_ignored(comparison, outcome)
    outcome.losses = table.rows(sweep, terms, shares)
    return outcome


def _on_other_batches(comparison: Comparison, aligned: AlignedPass, terms: Terms, outcome: Outcome) -> None:
    """A mask's count may equal the batch size, say, so that dividing by either gives the same."""
    for number, reference in enumerate(comparison.reference.on_other_batches(), 2):
        other, observed = comparison.against(reference), reference.observed("losses", "probe")
        assert observed is not None
        run, subject = gradients.real_run(other, observed, outcome.findings), f"total, batch {number}"
        # A mean over no position at all, which a real batch would not have.
        if not is_repeatable(aligned.alignment, observed) or run.result(0).outputs["total"].isnan().any():
            continue
        owed = _total(run, aligned, terms, other.ledger.owe("losses", subject))
        if owed.differs:
            del other.passes.aligned["losses"]
            Judge(other, other.passes.align("losses"), "losses").judge({"probe": [owed]}, outcome)
            return
        if not owed.agrees:
            other.ledger.skip("losses", subject, owed.entry.reason)
        elif not comparison.differing("gradients") and gradients.tables_differ(run, aligned, outcome.findings):
            del other.passes.aligned["losses"]
            again = other.passes.align("losses")
            gradients.check(run, again, twin_follows(other, again), outcome)
            return


def _one_sided(comparison: Comparison, aligned: AlignedPass, terms: Terms, outcome: Outcome) -> None:
    ledger = comparison.ledger
    for number, (finding, value) in enumerate(one_sided.findings(comparison, aligned.sweep, terms)):
        side, (name,) = "port" if finding.port else "reference", finding.port or finding.reference
        owed = ledger.owe("losses", f"the {side}'s term {name}" + f" ({number + 1})" * bool(number))
        owed.compare(*((value, 0.0) if finding.port else (0.0, value)))
        outcome.findings.append(finding.explaining(owed))
    for side, name in one_sided.idle(aligned.sweep, terms):
        ledger.owe("losses", f"the {side}'s term {name}").leave(
            f'Only the {side} has the loss term "{name}", and it is 0 on the probe. Give both sides the term, '
            "or give the inputs a `range` or a `file` on which it counts."
        )


def _term(run: RealRun, name: str, plus: float, way: int) -> torch.Tensor:
    return run.result(way).outputs[name].sum() + plus


def _total(run: RealRun, aligned: AlignedPass, terms: Terms, owed: Obligation) -> Obligation:
    """Less the terms that only one side has."""
    twin = observed_probe(run.comparison, aligned, run.which)
    leaves = Leaves(aligned.alignment, twin)
    replay = Replay(lambda node: run.weights[node.name] if node.kind == "weight" else leaves(node))
    try:
        # Each is added to the other side: a difference of totals would lose the digits that are compared.
        port_lacks = sum(part.factor * float(twin.value(part.node)) for part in terms.only_reference)
        reference_lacks = sum(part.factor * float(replay.value(part.node)) for part in terms.only_port)
    except ReplayError as problem:
        owed.leave(f"The terms of one side only could not be taken out of the total: {problem}")
        return owed
    expected, limit = (
        tensors(run.observed.outputs)["total"].sum() + reference_lacks,
        tolerance_of(run.comparison, "losses"),
    )
    lost = functools.partial(_lost_in_float32, run, aligned, leaves)
    held(run.comparison, owed, functools.partial(_term, run, "total", port_lacks), expected, limit, lost=lost)
    return owed


def _lost_in_float32(run: RealRun, aligned: AlignedPass, leaves: Leaves) -> float:
    """A sigmoid near 1 moves in steps that no nudge crosses, and a logarithm of it makes them large."""
    batch = run.comparison.port_batch(run.comparison.reference.batch("losses"))

    def given(node: Node) -> torch.Tensor | None:
        return (
            run.weights[node.name]
            if node.kind == "weight"
            else batch[node.name]
            if node.kind == "input"
            else leaves(node)
        )

    total = aligned.alignment.port.graph.outputs["total"]
    try:
        precise, rounded = (
            float(Replay(given, None, each).value(total).sum()) for each in (torch.float64, torch.float32)
        )
    except ReplayError:
        return 0.0
    return precise - rounded


def _measured(run: RealRun, aligned: AlignedPass, terms: Terms) -> Iterator[Obligation]:
    """The total, then each term that both sides name, lest a large one hide it."""
    comparison, sweep, expected = run.comparison, aligned.sweep, tensors(run.observed.outputs)
    port, reference = aligned.alignment.port.graph, aligned.alignment.reference.graph
    limit = tolerance_of(comparison, "losses")
    yield _total(run, aligned, terms, _owed(comparison, "total", run.which))
    for name in terms.shared if not aligned.alignment.unexamined else ():
        # One side may report a term before its weight, and the other after.
        if (
            relative_error(sweep.value(port.outputs[name]).sum(), sweep.value(reference.outputs[name]).sum())
            <= ROUNDING
        ):
            owed, scale = _owed(comparison, name, run.which), 1e-2 * abs(float(expected["total"].nan_to_num().sum()))
            held(
                comparison,
                owed,
                functools.partial(_term, run, name, 0.0),
                expected[name].sum(),
                limit,
                min(scale, 1e-2),
            )
            yield owed
