"""The step as a whole, with nothing taken apart: its moves on made-up gradients, and the first real steps' losses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from portproof.checks.updates import gradient, schedules
from portproof.checks.updates.gradient import Excess
from portproof.checks.updates.non_finite import non_finite
from portproof.checks.updates.sides import Sides, side_by_side
from portproof.checks.updates.walk import may_change_rates
from portproof.errors import UserError
from portproof.ledger.distance import distance
from portproof.report.finding import Finding, Outcome
from portproof.report.text import some_of
from portproof_shared import experiments
from portproof_shared.training_probes import Arrays

SUBJECT = "whole steps on made-up gradients"
_LIMIT = 1e-2
_ROUNDING = 1e-6  # of a weight, in a move


def without_optimizer(sides: Sides, excess: Excess, subjects: Sequence[str]) -> None:
    """A step that assigns to the weights itself can't be taken apart, so its whole moves stand for every part."""
    measured, port = sides.reference.measured, sides.port
    if measured is None or not measured.moves:
        for subject in subjects:
            sides.owe(subject).leave(
                "The port's step has no optimizer object. In a model of this size, use a torch.optim.Optimizer."
            )
        return
    # A factor on the loss is then one with the rate.
    excess.is_made_up_for = True
    port.scales.update({name: port.scales.get(name, 1.0) / factor for name, factor in excess.factors.items()})
    sides.owe(SUBJECT).stands_for(sides.owe(each).key for each in subjects if each != schedules.SUBJECT)
    is_changing = any(group.schedule.changes for group in sides.reference.groups) or (
        port.optimizers and may_change_rates(port)
    )
    counts = (measured.counts_steps and not sides.reference.weights) or (port.counters and not port.optimizers)
    reason = "A step that assigns to the weights itself has no rate to read. Put its rule in an optimizer class."
    if is_changing or (counts and sides.comparison.settings.train.total_steps):
        sides.owe(schedules.SUBJECT).leave(reason)
    elif counts:
        sides.skip(schedules.SUBJECT, reason)
    else:
        sides.owe(SUBJECT).stands_for([sides.owe(schedules.SUBJECT).key])


def check(sides: Sides, outcome: Outcome, excess: Excess) -> None:
    measured = sides.reference.measured
    assert measured is not None
    errors = [each for each in outcome.findings if each.severity == "error"]
    _curves(sides, outcome, is_judged=not errors and not sides.upstream)
    is_taken_apart = bool(sides.reference.weights and sides.port.optimizers)
    is_joint = excess.in_step or excess.factors or any(gradient.penalties(sides))
    if not measured.moves or (is_taken_apart and (is_joint or errors or _trains_other_weights(sides))):
        return  # it is owed only as a net under the parts, once they agree
    owed, moves = sides.owe(SUBJECT), experiments.whole_steps(sides.port, measured.length)
    differing: list[tuple[int, list[str]]] = []
    for number, ours in enumerate(moves):
        theirs = sides.stored(f"moves/{number}")
        pairs = {name: _in_units(sides, name, ours, theirs) for name in theirs if name in ours}
        whole = side_by_side({n: pair[0] for n, pair in pairs.items()}, {n: pair[1] for n, pair in pairs.items()}, 0.0)
        if not pairs:
            owed.leave("No weight of the port's could be held to the reference's element by element.")
        elif not owed.compare(*whole, sides.loosened(_LIMIT)):
            differing.append((number, [name for name, pair in pairs.items() if distance(*pair) > _LIMIT]))
    if owed.differs and any(each.severity != "note" for each in outcome.findings):
        outcome.findings[:] = [each.explaining(owed) for each in outcome.findings]
    elif owed.differs and sides.upstream and _trains_other_weights(sides):
        owed.follows |= sides.upstream
    elif owed.differs:
        outcome.findings.append(_finding(sides, *differing[0]).explaining(owed))


def _trains_other_weights(sides: Sides) -> bool:
    measured = sides.reference.measured
    theirs = {other for name in sides.port.learning for other in sides.pairs.get(name) or [""]}
    return measured is None or theirs != set(measured.learning)


def _in_units(sides: Sides, name: str, ours: Arrays, theirs: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Both moves, on a base that is just large enough to drown the weight's own rounding."""
    base = (
        _ROUNDING
        / _LIMIT
        * np.abs(sides.port.take(name, sides.port.start[name])).max()
        * np.where(theirs[name] < 0, -1, 1)
    )
    return ours[name] + base, theirs[name] + base


def _finding(sides: Sides, number: int, names: list[str]) -> Finding:
    written = [place for name in names for place in sides.watch.weights.get(name, ())]
    where, error = (*written, *sides.watch.gradients, *sides.step_lines()), sides.owe(SUBJECT).entry.error
    if not number:
        message = f"With no gradient at all, the two steps move {some_of(names)} differently."
        return sides.finding(
            "weight-decay", names, message, "Decay the weights as the reference's step does.", where=where, error=error
        )
    message = f"On the same gradients, the two steps move {some_of(names)} differently, from update {number + 1} on."
    fix = "Give the port the reference's rate, update rule and clipping."
    return sides.finding("optimizer", names, message, fix, where=where, error=error)


def _curves(sides: Sides, outcome: Outcome, is_judged: bool) -> None:
    """Only their being finite is judged: rounding soon parts the curves of a deep network."""
    measured = sides.reference.measured
    if measured is None or not measured.curves or not sides.port.has_losses:
        return
    try:
        port = experiments.curves(sides.port, len(measured.curves["total"]) - 1)
    except UserError:
        if is_judged:
            raise
        return
    terms = {term: term for term in measured.curves if term in port}
    for term, values in measured.curves.items():
        free = [
            own for own in port if own not in terms.values() and math.isclose(port[own][0], values[0], rel_tol=1e-3)
        ]
        terms |= {term: free[0]} if free and term not in terms else {}
    outcome.curves = {
        term: {"reference": list(measured.curves[term]), "port": port[own]} for term, own in terms.items()
    }
    theirs = np.abs(measured.curves["total"])
    if is_judged and np.isfinite(theirs).all() and theirs.max() < 1e4 * (theirs[0] + 1):
        finite = sides.owe("the first steps stay finite")
        if not finite.compare(np.isfinite(port["total"]), np.isfinite(theirs)):
            outcome.findings.append(non_finite(sides).explaining(finite))
