"""What the step minimises: the model's gradient as it reaches the update, whatever the rate.

Where the reference's step minimises just its losses, the port's is held to the port's own losses, which the
`gradients` check holds to the reference's. That is exact to the last digits, and a wrong layer can't upset it.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from portproof.checks.updates import constraints
from portproof.checks.updates.lines import defining_lines, one_of, wrong_numbers
from portproof.checks.updates.non_finite import non_finite
from portproof.checks.updates.sides import CHECK, Sides, number, side_by_side
from portproof.ir.place import Place
from portproof.ledger.distance import distance
from portproof.observe.events.patching import wrapped
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof.source.edits import Remove, Replace
from portproof.source.reading import read, syntax
from portproof_shared import experiments
from portproof_shared.trainer import StepTrial
from portproof_shared.training_probes import Arrays, proportion, rounded

SUBJECT = "the gradient that reaches the update"
_LIMIT = 2e-4
_ACROSS = 2e-3  # between two frameworks
_CEILING = 0.25  # a flipped ReLU moves a deep network's gradients by per cents
_FLOOR = 1e-2


@dataclass
class Excess:
    """How the port's gradient differs in ways that its optimizer may make up for. Keys are the port's weights."""

    factors: dict[str, float] = field(default_factory=dict)
    in_step: dict[str, float] = field(default_factory=dict)  # multiples of the weight, from an L2 term in a step
    readings: list[_Reading] = field(default_factory=list)
    limit: float = _LIMIT
    is_across: bool = False  # held to the reference's gradient, not to that of its own losses
    is_made_up_for: bool = False  # the factors, by the optimizer
    keep: float = 1.0


@dataclass(frozen=True)
class _Reading:
    count: int
    port: Arrays
    expected: Arrays

    def pair(self, port: Arrays | None = None) -> tuple[np.ndarray, np.ndarray]:
        return side_by_side(self.port if port is None else port, self.expected, _FLOOR)


def penalties(sides: Sides) -> Iterator[tuple[Finding, dict[str, float]]]:
    """Each L2 term that only one side's losses have, and what it adds to the port's gradient over the reference's."""
    for finding in sides.comparison.findings:
        if l2 := finding.evidence.get("l2"):
            held, pairs = l2["coefficients"], sides.pairs.items()
            if l2["side"] == "port":
                yield finding, {name: 2 * held[name] for name in sides.pairs if name in held}
            else:
                yield finding, {name: -2 * held[other] for name, others in pairs for other in others if other in held}


def measure(sides: Sides, found: Sequence[Finding]) -> Excess:
    """`found` are this check's findings so far."""
    measured, port, owed = sides.reference.measured, sides.port, sides.owe(SUBJECT)
    assert measured is not None
    if not measured.counts or not (port.own_step or port.has_losses):
        sides.skip(SUBJECT, "One side has neither losses() nor step(), so it has no loss to minimise.")
        return Excess()
    is_across = not (measured.is_of_losses and port.has_losses)
    excess = Excess(is_across=is_across, keep=measured.keep, limit=_ACROSS if is_across else _LIMIT)
    excess.limit = max(sides.loosened(excess.limit), 30 * torch.finfo(sides.comparison.precision).eps)
    if uncleared := [each for each in found if each.cause == "zero-grad"]:
        if sides.comparison.fails(uncleared):
            owed.leave("Old gradients reach the update, or none do. Mend that first.")
        else:
            sides.skip(SUBJECT, "The accepted `zero-grad` changes it.")
        return Excess()
    if port.length != measured.length and port.optimizers and sides.reference.weights:
        owed.leave(
            f"The port takes {port.length} calls of its step to update every weight for the first time, and the "
            f"reference {measured.length}. Make them the same."
        )
        return Excess()

    last = experiments.last_count(port) if port.own_step or max(measured.counts) > 1 else 1
    counts = [count for count in measured.counts if count <= last]
    if len(counts) < len(measured.counts) and is_across:
        sides.skip(f"the gradient after update {last:,}", "The port's step does not run that far.")
    # The port's gradient may go by the count, though the reference's doesn't.
    for count in dict.fromkeys([*counts, *[last] * (port.own_step and not is_across)]):
        ours, batches = _minimised(sides, count, excess)
        if is_across:
            expected = sides.stored(f"gradient/{count}")
            for _, added in penalties(sides):
                expected |= {
                    name: expected[name] + added[name] * _weight(sides, name) for name in added if name in expected
                }
        else:
            with _precisely(excess):
                expected = experiments.of_losses(port, batches) if port.own_step or count else ours
        excess.readings.append(_Reading(count, ours, {name: expected[name] for name in expected if name in ours}))
    if not all(reading.expected for reading in excess.readings):
        owed.leave("No weight gets a gradient in both steps.")
        return Excess()
    if not (is_across and sides.upstream):
        _fit(sides, excess)
    return excess


def _precisely(excess: Excess) -> contextlib.AbstractContextManager[object]:
    """A step may be under autocast while its losses() is not."""
    if excess.is_across:
        return contextlib.nullcontext()
    return wrapped(torch.autocast, "__init__", lambda make, cast, *args, **kwargs: make(cast, "cpu", enabled=False))


def _minimised(sides: Sides, count: int, excess: Excess) -> tuple[Arrays, range]:
    with _precisely(excess):
        return experiments.minimised(sides.port, count, excess.keep)


def _weight(sides: Sides, name: str) -> np.ndarray:
    return sides.port.take(name, sides.port.start[name])


def _agrees(excess: Excess, ports: Sequence[Arrays]) -> bool:
    pairs = [reading.pair(port) for reading, port in zip(excess.readings, ports, strict=True)]
    return all(distance(*pair) <= excess.limit for pair in pairs)


def _without(sides: Sides, port: Arrays, factors: dict[str, float], in_step: dict[str, float]) -> Arrays:
    return {
        name: (values - in_step.get(name, 0.0) * _weight(sides, name)) / factors.get(name, 1.0)
        for name, values in port.items()
    }


def _fit(sides: Sides, excess: Excess) -> None:
    """A multiple of each weight added, nothing, one factor, or a factor for each weight: whichever mends all."""
    first = excess.readings[0]
    if not np.isfinite(first.pair()).all():
        return
    added, factors = {}, {}
    for name, expected in first.expected.items():
        rest, size = first.port[name] - expected, np.linalg.norm(expected)
        # Rounding is in proportion to no weight, so among enough elements even a faint L2 term stands out.
        if np.linalg.norm(rest) > (1e-6 if rest.size > 4 else 1e-2 * excess.limit) * size:
            added[name] = proportion(rest, _weight(sides, name), 0.05) or 0.0
        if np.linalg.norm(rest) > excess.limit * size:
            factors[name] = rounded(proportion(first.port[name], expected, 1e-2) or 1.0, 4)
    amounts = [value for name, value in added.items() if value and first.port[name].size > 4]
    added = {name: rounded(value, 3) for name, value in added.items() if one_of(amounts, 0.02)(value)}
    whole = rounded(proportion(*first.pair(), max(excess.limit, 1e-2)) or 1.0, 4)
    guesses: list[tuple[dict[str, float], dict[str, float]]] = [({}, added), ({}, {})]
    guesses += [(dict.fromkeys(first.expected, whole), {}), (factors, {})]
    for guess in guesses:
        if _agrees(excess, [_without(sides, each.port, *guess) for each in excess.readings]):
            excess.factors, excess.in_step = guess
            return


def judge(sides: Sides, excess: Excess) -> list[Finding]:
    """An L2 term in a step counts with the optimizer's decay, where there is an optimizer to hold it to."""
    owed, port = sides.owe(SUBJECT) if excess.readings else None, sides.port
    if owed is None:
        return []
    factors = excess.factors if excess.is_made_up_for else {}
    in_step = excess.in_step if sides.reference.weights and port.optimizers else {}
    differing = []
    for reading in excess.readings:

        def nudged(reading: _Reading = reading) -> Iterator[np.ndarray]:
            for seed in range(4 * (excess.is_across and not sides.upstream)):
                with port.nudged(seed):
                    again = _minimised(sides, reading.count, excess)[0]
                yield reading.pair(_without(sides, again, factors, in_step))[0]

        ours, theirs = reading.pair(_without(sides, reading.port, factors, in_step))
        if not owed.compare(ours, theirs, excess.limit, rounding=nudged, ceiling=_CEILING):
            differing.append(reading)
            break
    if not owed.differs:
        return []
    # A second network's gradient is taken at weights that a constraint has already acted on.
    causes = sides.upstream | {key for key in sides.comparison.differing(CHECK) if key[1] == constraints.SUBJECT}
    if excess.is_across and (sides.upstream or (causes and len(set(port.optimizers)) > 1)):
        owed.follows |= causes
        return []
    if reason := _doubt(sides, excess):
        owed.doubt(reason)
        return []
    return [_explained(sides, excess, differing[0], owed.entry.error).explaining(owed)]


def _doubt(sides: Sides, excess: Excess) -> str:
    """Random numbers are fixed in a way that both sides' code may yet read differently."""
    randomness, measured = sides.port.randomness, sides.reference.measured
    assert measured is not None
    is_unshared = bool(randomness.free)
    if excess.is_across and randomness.was_used and sides.port.has_losses and measured.curves:
        sides.port.restart()
        is_apart = not math.isclose(sides.port.losses(0)["total"], measured.curves["total"][0], rel_tol=excess.limit)
        is_unshared |= is_apart and not any(penalties(sides))
    return (
        "The two steps use random numbers that could not be made the same, so their gradients can't be compared."
        * is_unshared
    )


def _explained(sides: Sides, excess: Excess, reading: _Reading, error: float | None) -> Finding:
    watch, port = sides.watch, sides.port
    if not np.isfinite(reading.pair()[0]).all():
        return non_finite(sides)
    gaps = {name: distance(reading.port[name], values) for name, values in reading.expected.items()}
    names = [name for name, gap in gaps.items() if gap > excess.limit]
    hooks = [place for name in names for place in sides.hook_lines(name)]
    where = (*hooks, *sides.backward_lines(), *watch.gradients, *sides.step_lines())
    wanted = "the reference's step" if excess.is_across else "the total of losses()"
    fix = (
        "Minimise what the reference's step does."
        if excess.is_across
        else 'Call backward() on the "total" of losses().'
    )

    def finding(cause: str, message: str, advice: str = fix, lines: Sequence[Place] = ()) -> Finding:
        found = sides.finding(cause, names, message, advice, where=(*lines, *where), error=error)
        return found if excess.is_across or hooks else _with_total(sides, found)

    if hooks:
        return finding("gradient", f"A hook changes the gradient of {some_of(names)}.", "Remove the hook.")
    if excess.factors:
        factor, times = excess.factors[next(name for name in names if name in excess.factors)], port.length
        message = f"The gradient that reaches the update of {some_of(names)} is {factor:.4g} times that of {wanted}."
        advice = f"Divide the loss by {number(factor)} before backward()."
        if times > 1 and math.isclose(factor, times, rel_tol=1e-2):
            message += f" The step sums the gradients of {times} calls, and the reference takes their mean."
        found = sides.finding("loss-scale", names, message, advice, where=where, error=error)
        divided = [Replace(call, f"($receiver / {factor:g}).backward($args)") for call in watch.backwards]
        return (found if times > 1 or excess.is_across else _with_total(sides, found)).proposing(*divided)
    if watch.evaluating:
        name, lines = next(iter(watch.evaluating.items()))
        message = f"step() trains with {name or 'the model'} in evaluation mode."
        found = sides.finding("mode", names, message, "Call model.train() in step().", where=(*lines[:1], *where))
        return found.proposing(*(Replace(at, "$receiver.train()") for at in lines[:1])).proposing(
            *map(Remove, lines[:1])
        )
    if reading.count > 1:
        return _of_ramp(sides, excess, reading, finding)
    if reading.count and distance(*side_by_side(reading.port, excess.readings[0].port, _FLOOR)) < excess.limit:
        return finding(
            "stale-batch", "The second step takes the gradient of the first batch again.", "Use each call's own batch."
        )
    if term := _term_left_out(sides):
        return finding("loss-missing", f'losses() has the term "{term}", but step() minimises the total without it.')
    message = f"The gradient that reaches the update of {some_of(names)} is not that of {wanted}."
    if len(set(port.optimizers)) > 1:
        message += " Either its loss differs, or it is taken on the other side of another network's update."
    return finding("loss-formula", message)


def _of_ramp(sides: Sides, excess: Excess, reading: _Reading, finding: Callable[..., Finding]) -> Finding:
    """A term that counts for more, or less, as training goes on."""
    port, term = sides.port, ""
    if port.has_losses:
        port.restart()
        port.cycle(StepTrial(0.0, keep=1.0))
        first = port.losses(0)
        port.wind(experiments.last_count(port))
        term = next((name for name, value in port.losses(0).items() if value != first[name] and name != "total"), "")
    # The two readings are of one batch, so their difference is that term's gradient alone.
    early = next((each for each in excess.readings if each.count == 1), reading)
    ours, theirs = (
        np.concatenate([late[name] - soon[name] for name in reading.expected])
        for late, soon in ((reading.port, early.port), (reading.expected, early.expected))
    )
    factor = rounded(proportion(ours, theirs, 0.05) or 0.0, 2)
    which = f'The term "{term}"' if term else "A term"
    how = f"{factor:g} times as much as in the reference" if factor else "otherwise than in the reference"
    message = f"{which} changes its weight over time. At update {reading.count:,} it counts {how}."
    recorded = sides.comparison.passes.aligned.get("losses")
    calls = recorded.alignment.port.graph.outputs[term].origin.places[:1] if term and recorded else ()
    lines = [line for call in calls for line in (*defining_lines(call)[:2], call)]
    found = finding("loss-scale", message, "Compute and weight the term as the reference does.", lines)
    for at in wrong_numbers(calls, lambda value: value not in (0, 1, 2))[:3] if factor > 0 else ():
        value = syntax(at).value  # a whole number is the ramp's length
        found = found.proposing(Replace(at, str(round(value * factor)) if value >= 10 else number(value / factor)))
    return found


def _term_left_out(sides: Sides) -> str:
    backwards = sides.watch.log.backwards
    if not sides.port.has_losses or len(backwards) != 3 or backwards[0].loss is None:
        return ""
    sides.port.restart()
    terms = sides.port.losses(0)
    lack = terms.pop("total") - backwards[0].loss
    return next((term for term, value in terms.items() if value and math.isclose(lack, value, rel_tol=0.01)), "")


def _with_total(sides: Sides, finding: Finding) -> Finding:
    """Proposes that the step minimise what losses() gives."""
    functions, calls = sides.comparison.port.functions, sides.watch.backwards
    if len(calls) != 1:
        return finding
    call = f"losses({', '.join(inspect.signature(functions.table['losses']).parameters)})"
    file = read(calls[0].file)
    assigned = [file.at(line) for line in sides.backward_lines()[:-1]]
    for total in (f"sum({call}.values())", f'{call}["total"]', call):
        edits = [Replace(file.place(each.value), total) for each in assigned if isinstance(each, ast.Assign)]
        finding = finding.proposing(*edits or [Replace(calls[0], f"{total}.backward()")])
    return finding
