"""Both sides' first steps, from the same weights, batches and draws. The net under the other findings."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from portproof.checks.updates.coverage import second_biases
from portproof.checks.updates.non_finite import NonFiniteMode, Source
from portproof.checks.updates.optimizers import rewound
from portproof.checks.updates.rule_findings import Rules
from portproof.checks.updates.rules import NOTHING_AROUND, Rule
from portproof.checks.updates.sides import Sides
from portproof.checks.updates.trainer import Corrections, Curves, Trainer
from portproof.checks.updates.training import Run
from portproof.errors import UserError
from portproof.observe.events.steps import watching_steps
from portproof.report.finding import Finding
from portproof_shared.batches import make_batch, padded
from portproof_shared.training_probes import run_batches

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

_FLOOR = 1e-3  # of a term's largest value: a smaller gap is never reported
_DRIFTS = 10  # how many times the port's drift from itself a gap must be
_NUDGES = (1, -1, 2, -2)


@dataclass(frozen=True)
class FirstSteps:
    curves: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    gap: float | None = None  # the largest between the curves, if only `framework` differences can have caused it
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Parting:
    """The term whose curves are furthest apart, for how far the port drifts from itself."""

    trainer: Trainer
    port: Curves
    term: str
    gap: float
    drift: float

    @property
    def words(self) -> str:
        return (
            f'In the first steps the curves of "{self.term}" part by {self.gap:.1e} of its size; '
            f"with its weights moved by 1e-5, the port drifts from itself by {self.drift:.1e}."
        )


def batches_of(comparison: Comparison, steps: int, run: int) -> list[dict[str, np.ndarray]]:
    """In the reference's layout. Rows from a file come from the fixed batch, since the file may be gone."""
    reference, project = comparison.reference, comparison.project
    if reference.trace is None:
        specs, seed = padded(project.input_specs() + project.target_specs()), comparison.options.seed
    else:
        model = reference.trace.section("model")
        specs, seed = model["inputs"] + model["targets"], model["seed"]
    fixed, drawn = reference.batch("losses"), [spec for spec in specs if not spec.get("file")]
    batches = []
    for index in run_batches(steps, run):
        rolled = {name: np.roll(rows, -index, axis=0) if rows.ndim else rows for name, rows in fixed.items()}
        batches.append(rolled | make_batch(drawn, seed, index))
    return batches


def first_steps(sides: Sides, measured: Sequence[Rules], found: Sequence[Finding], obstacle: str) -> FirstSteps:
    """`found` holds this check's findings so far. `obstacle` is why the curves can't be judged, if it is known."""
    runs, comparison = sides.reference.runs, sides.comparison
    trainer = _trainer(sides, 0, comparison.weights("probe"))
    # Both sides start from probe weights, whatever the port's set-up does.
    errors = [each for each in (*comparison.findings, *found) if each.severity == "error" and each.check != "init"]
    try:
        port = trainer.run()
    except UserError:
        if comparison.fails(errors):
            return FirstSteps()
        raise
    terms = _paired_terms(runs[0].curves, port)
    curves = {term: {"reference": list(runs[0].curves[term]), "port": port[own]} for term, own in terms.items()}
    if comparison.fails(errors):
        return FirstSteps(curves)
    if errors:
        obstacle = f"the accepted `{errors[0].cause}` may make them part"

    # A term that starts apart is another check's matter, such as an L2 term that the other side has as a decay.
    terms = {term: own for term, own in terms.items() if _gap(runs[0].curves[term][:1], port[own][:1]) < _FLOOR}
    obstacle = obstacle or _obstacle(sides, terms)
    if obstacle:
        remark = f"The first steps are shown but not judged: {obstacle}. Check that both steps minimise the same loss."
        return FirstSteps(curves, remarks=[remark])
    gap = max(_gap(runs[0].curves[term], port[own]) for term, own in terms.items())
    floor = max([_FLOOR, *(value for key, value in comparison.settings.tolerance.items() if key != "preprocessing")])
    if sides.reference.own_step and any(finding.cause == "framework" for finding in comparison.findings):
        floor = max(floor, 2e-2)  # such a step may read running variances, which differ and can't be corrected
    if finding := _minimises_less(sides, trainer, port):
        return FirstSteps(curves, findings=[finding])
    if gap <= floor:
        return FirstSteps(curves, gap)

    # A gap counts only if it is far beyond the port's drift from itself, on every series of batches.
    corrections, partings = _corrections(sides, measured), []
    for number, run in enumerate(runs):
        trainer = replace(_trainer(sides, number, trainer.start) if number else trainer, corrections=corrections)
        corrected = trainer.run() if number or corrections.rules or corrections.frozen else port
        parting = _parting(trainer, run, corrected, terms, floor)
        if parting.gap == math.inf:
            return FirstSteps(curves, findings=[_non_finite(sides, trainer)])
        if parting.gap <= floor:
            return FirstSteps(curves, None if number else gap)
        if parting.gap <= floor + _DRIFTS * parting.drift:
            return FirstSteps(curves, remarks=[f"{parting.words} The gap therefore shows nothing."])
        partings.append(parting)
    return FirstSteps(curves, findings=[_explained(sides, partings[0])])


def _trainer(sides: Sides, number: int, start: Mapping[str, torch.Tensor]) -> Trainer:
    comparison, run = sides.comparison, sides.reference.runs[number]
    steps = len(run.curves["total"]) - 1
    batches = [comparison.port_batch(batch) for batch in batches_of(comparison, steps, number)]

    def draws(step: int) -> contextlib.AbstractContextManager[object]:
        shared = run.draws(step)
        return comparison.shared_draws("losses", shared) if shared else contextlib.nullcontext()

    return Trainer(comparison.port, start, batches, draws)


def _paired_terms(reference: Mapping[str, Sequence[float]], port: Curves) -> dict[str, str]:
    """By name, or else by their first values."""
    terms = {term: term for term in reference if term in port}
    for term in reference:
        free = [own for own in port if own not in terms.values() and _gap(reference[term][:1], port[own][:1]) < _FLOOR]
        if term not in terms and free:
            terms[term] = free[0]
    return terms


def _gap(reference: Sequence[float], port: Sequence[float]) -> float:
    return _spread(reference, port) / max(*map(abs, _finite(reference)), 1e-12, 0.0)


def _finite(curve: Sequence[float]) -> list[float]:
    return [value for value in curve if math.isfinite(value)]


def _spread(a: Sequence[float], b: Sequence[float]) -> float:
    return float(np.nan_to_num(np.abs(np.subtract(a, b)), nan=np.inf, posinf=np.inf).max())


def _obstacle(sides: Sides, terms: Mapping[str, str]) -> str:
    runs = sides.reference.runs
    if any(_diverges(run) for run in runs):
        return "the reference itself diverges from the probe weights"
    if not terms:
        return "the losses differ before the first step, as when random draws can't be shared"
    if not all(run.shared for run in runs):
        return "the reference's step makes random draws that its losses don't"
    if any(seen["pace"] < 0.99 for seen in sides.reference.weights.values()):
        return "some calls of step make no update"
    clips = any(seen["clip"] for seen in sides.reference.weights.values())
    if clips and any("l2" in finding.evidence for finding in sides.comparison.findings):
        return "clipping acts on an L2 term but not on the decay that stands for it"
    return ""


def _diverges(run: Run) -> bool:
    total = np.abs(run.curves["total"])
    return not all(np.isfinite(curve).all() for curve in run.curves.values()) or total.max() > 1e4 * (total[0] + 1)


def _corrections(sides: Sides, measured: Sequence[Rules]) -> Corrections:
    corrected: dict[str, Rule] = {}
    for rules in measured:
        own = None if rules.agree else rules.pair.port.stand_in.response(rules.response.rates, NOTHING_AROUND).rule
        if own and rules.reference:
            forms = ("eps", "eps_at", "accumulator", "rate_in_velocity")
            rule = replace(own, **{form: getattr(rules.reference, form) for form in forms})
            corrected.update(dict.fromkeys(rules.pair.weights if rule != own else (), rule))
    return Corrections(corrected, second_biases(sides))


def _parting(trainer: Trainer, run: Run, port: Curves, terms: Mapping[str, str], floor: float) -> _Parting:
    gaps = {term: _gap(run.curves[term], port[own]) for term, own in terms.items()}
    drifts = dict.fromkeys(terms, 0.0)

    def excess(term: str) -> float:
        return gaps[term] / (floor + _DRIFTS * drifts[term])

    for nudge in _NUDGES:
        if not 1 < max(map(excess, terms)) < math.inf:
            break
        nudged = replace(trainer, nudge=nudge).run()
        drifts = {term: max(drifts[term], _gap(port[own], nudged[own])) for term, own in terms.items()}
    term = max(terms, key=excess)
    return _Parting(trainer, port, term, gaps[term], drifts[term])


def _explained(sides: Sides, parting: _Parting) -> Finding:
    trainer, port = parting.trainer, parting.port
    minimised, in_eval = _watch_step(trainer)
    program = sides.comparison.port
    where = (
        *sides.backward_lines(),
        *([program.functions.place("step")] if sides.port.own_step else sides.step_lines()),
    )
    cause, confirmed, fix = "unexplained", False, "Compare the two steps line by line: which loss, and in what order."
    message = "The optimizers agree, but training does not."
    if in_eval:
        cause, confirmed, fix = "mode", True, "Call model.train() in step(), or leave the mode as it is."
        message = f"step() trains with {in_eval[0] or 'the model'} in evaluation mode."
    elif not sides.reference.own_step and len(minimised) == len(trainer.batches) - 1:
        ratios = np.array(minimised) / np.array(port["total"][:-1])
        if abs(ratios[0] - 1) > _FLOOR:
            cause = "loss-scale" if np.ptp(ratios) < 1e-4 * abs(ratios[0]) else "loss-formula"
            confirmed, fix = True, 'In step(), call backward() on the "total" of losses().'
            message = f"step() minimises {minimised[0]:.5g}, which is {ratios[0]:.4g} times the total of losses()."
    return sides.finding(
        cause, (), f"{message} {parting.words}", fix, confirmed=confirmed, where=where, error=parting.gap
    )


def _watch_step(trainer: Trainer) -> tuple[list[float], list[str]]:
    """What each backward pass started from, and the modules that the step, but not the losses, left in eval mode."""
    program = trainer.program
    with watching_steps(tuple) as log:
        trainer.run()
    modes = []
    with rewound(program):
        for call in (program.losses, program.step):
            call(trainer.batches[0])
            modes.append([name for name, module in program.model.named_modules() if not module.training])
    minimised = [event.loss for event in log.backwards if event.loss is not None]
    return minimised, [name for name in modes[1] if name not in modes[0]]


def _minimises_less(sides: Sides, trainer: Trainer, port: Curves) -> Finding | None:
    """A term that the step leaves out may be too small to show in the curves."""
    backwards = sides.port.log.backwards
    if sides.reference.own_step or not sides.port.own_step or len(port) < 3 or len(backwards) != 3:
        return None
    with watching_steps(tuple) as log:
        replace(trainer, batches=trainer.batches[:2]).run()
    total, minimised = port["total"][0], log.backwards[0].loss if log.backwards else None
    for term, (value, *_) in port.items():
        shows = term != "total" and abs(value) > 1e-4 * abs(total)
        if shows and minimised and math.isclose(total - minimised, value, rel_tol=0.01):
            message = f'losses() has the term "{term}", but step() minimises the total without it.'
            fix = "In step(), call backward() on the total of every term."
            return sides.finding("loss-missing", (), message, fix, where=sides.backward_lines())
    return None


def _non_finite(sides: Sides, trainer: Trainer) -> Finding:
    mode = NonFiniteMode()
    sources: list[Source | None] = []

    def look(terms: Mapping[str, torch.Tensor]) -> None:
        sources.append(mode.source([*terms.values(), *trainer.program.model.parameters()]))

    with mode:
        replace(trainer, on_terms=look).run()
    step, source = next(((step, source) for step, source in enumerate(sources) if source), (0, None))
    if source is None:
        message = "The port's losses stop being finite within the first steps; the reference's don't."
        return sides.finding("non-finite", (), message, "", confirmed=False, where=sides.step_lines())
    what = f"the gradient of {source.operation}" if source.backward else source.operation
    message = (
        f"In training step {step + 1}, {what} gives {'NaN' if source.is_nan else 'an infinity'}, "
        "which reaches the port's losses. The reference's stay finite."
    )
    fix = f"Keep the input of {source.operation} in its safe range, as the reference does: clamp it, or add an epsilon."
    return sides.finding("non-finite", (), message, fix, where=source.places)
