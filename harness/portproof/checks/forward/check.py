"""The architecture, weights and forward checks: the same passes serve all three."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from portproof.checks import stored_state
from portproof.checks.comparison import Comparison
from portproof.checks.forward import outputs, table, weights
from portproof.checks.judging import MODES, Judge, drop_undecided, is_repeatable
from portproof.checks.real import RealRun
from portproof.checks.stored_state import StoredState
from portproof.errors import UserError
from portproof.ir.reference import PassName, WeightSet
from portproof.ledger.ledger import Ledger, Obligation
from portproof.mapping import doubt
from portproof.observe.record.places import raised_at
from portproof.report.finding import MODEL_CHECKS, Finding, Outcome

_SETS: dict[PassName, tuple[WeightSet, ...]] = {
    "eval": ("probe", "built"),
    "train": ("probe", "built"),
    "resized": ("probe",),
}
_EXTREMES: tuple[WeightSet, ...] = ("quiet", "loud")
RECORD_AGAIN = "The lock or the stored trace does not hold it. Run the reference to compare it."


def declare(comparison: Comparison) -> None:
    ledger, reference = comparison.ledger, comparison.reference
    if comparison.options.partial:
        return
    ledger.owe("architecture", f"layers and wiring, {MODES['eval']}")
    weights.declare(comparison)
    for name in _passes(comparison):
        for which in _SETS[name]:
            if observed := reference.observed(name, which):
                outputs.owed(ledger, name, which, observed)
            else:
                ledger.skip("forward", f"{MODES[name]}, weights as built", RECORD_AGAIN)
    for weight in stored_state.written(comparison, "train") if "train" in _passes(comparison) else ():
        ledger.owe("forward", stored_state.subject(weight))

    if comparison.settings.port.inference:
        ledger.owe("forward", MODES["train"]).waive("port.toml says that the port is for inference.")
    elif "train" in reference.failed:
        ledger.owe("forward", MODES["train"]).leave(
            f"The reference fails in training mode. {reference.failed['train']}"
        )
    elif "train" not in reference.passes:
        ledger.skip("forward", MODES["train"], reference.absent.get("train", RECORD_AGAIN))
    if "resized" in reference.passes and "resized" not in _passes(comparison):
        ledger.skip("forward", MODES["resized"], "port.toml says that the input is `fixed`.")
    elif reason := reference.failed.get("resized") or reference.absent.get("resized"):
        ledger.skip("forward", MODES["resized"], reason)


def _passes(comparison: Comparison) -> list[PassName]:
    reference, names = comparison.reference, [name for name in _SETS if name in comparison.reference.passes]
    fixed = [name for name, spec in comparison.settings.inputs.items() if spec.fixed]
    if "resized" in names and any(
        reference.batch("resized")[n].shape != reference.batch("eval")[n].shape for n in fixed
    ):
        names.remove("resized")
    return [name for name in names if name != "train" or not comparison.settings.port.inference]


def check(comparison: Comparison) -> Outcome:
    first = comparison.passes.align("eval")
    if not comparison.options.pictures:
        first.sweep.release()
    outcome = _as_far_as_it_goes(comparison) if comparison.options.partial else Outcome()
    if not comparison.options.partial:
        _judge(comparison, "eval", outcome)
    outcome.layers = table.rows(first, comparison.options.pictures)
    first.sweep.release()
    if comparison.options.partial:
        return outcome
    outcome.findings += comparison.diagnostician.notes(first)
    if comparison.precision != torch.float32:
        precision = str(comparison.precision).removeprefix("torch.")
        outcome.remarks.append(f"Layers were compared in float32; the real models, to the rounding of {precision}.")
    for name in _passes(comparison)[1:]:
        comparison.options.progress(f"Comparing {MODES[name]}")
        comparison.findings += outcome.findings
        outcome.findings = []
        try:
            if not _plainly_agrees(comparison, name, outcome):
                _judge(comparison, name, outcome)
                comparison.passes.aligned[name].sweep.release()
        except UserError as problem:
            _port_raises(comparison, name, problem, outcome)
        if name == "resized":
            shapes = ", ".join(
                str(comparison.reference.batch(name)[key].shape) for key in comparison.reference.input_names
            )
            said = f" It shows with inputs of shape {shapes}; a port for one size can say `fixed = true` in port.toml."
            outcome.findings = [replace(each, message=each.message + said) for each in outcome.findings]
    weights.measure(comparison, outcome)
    return outcome


def _runs(comparison: Comparison, name: PassName, sets: tuple[WeightSet, ...]) -> dict[WeightSet, RealRun]:
    observed = {which: comparison.reference.observed(name, which) for which in sets}
    return {which: RealRun(comparison, name, which, each) for which, each in observed.items() if each}


def _plainly_agrees(comparison: Comparison, name: PassName, outcome: Outcome) -> bool:
    """Where evaluation mode has mapped every weight and the real models agree, a pass needs no recording."""
    runs = _runs(comparison, name, _SETS[name])
    probe, trial = runs["probe"], Ledger()
    if comparison.differing(*MODEL_CHECKS) or probe.observed.draws or probe.result(0).is_random:
        return False
    agrees = all(each.agrees for each in outputs.measure(probe, trial)) and StoredState(probe, "forward", trial).agrees
    if not agrees or any(each.differs for run in runs.values() for each in outputs.measure(run, trial)):
        return False
    drop_undecided(comparison, name, {which: outputs.measure(run, comparison.ledger) for which, run in runs.items()})
    StoredState(probe, "forward", comparison.ledger).explain(None, outcome)
    return True


def _judge(comparison: Comparison, name: PassName, outcome: Outcome) -> None:
    ledger, aligned = comparison.ledger, comparison.passes.align(name)
    judge, sets = Judge(comparison, aligned, "forward"), _SETS[name]
    if name == "train":
        stored_state.pair_by_trial(_runs(comparison, name, ("probe",))["probe"], aligned.alignment)
    runs = _runs(comparison, name, sets + _EXTREMES * (name == "eval" and not judge.sees_extremes))
    if name == "eval" and not judge.sees_extremes and len(runs.keys() & _EXTREMES) < len(_EXTREMES):
        ledger.skip("forward", "quiet and loud weights, which show epsilons and clipping", RECORD_AGAIN)
    if not is_repeatable(aligned.alignment, runs["probe"].observed):
        _leave(comparison, name, "The reference draws random numbers that portproof can't read, and so can't share.")
        return
    if not judge.judge({which: outputs.measure(run, ledger) for which, run in runs.items()}, outcome):
        ledger.owe("architecture", f"layers and wiring, {MODES[name]}").leave(doubt.reason(aligned.alignment))
    if name == "train":
        StoredState(runs["probe"], "forward", ledger).explain(aligned, outcome)


def _open(comparison: Comparison, name: PassName) -> Iterator[Obligation]:
    for which in _SETS[name]:
        if observed := comparison.reference.observed(name, which):
            yield from outputs.owed(comparison.ledger, name, which, observed).values()


def _leave(comparison: Comparison, name: PassName, reason: str) -> None:
    for each in _open(comparison, name):
        each.leave(reason)


def _port_raises(comparison: Comparison, name: PassName, problem: UserError, outcome: Outcome) -> None:
    places = raised_at(problem)
    if name != "resized" or not places:
        _leave(comparison, name, f"{MODES[name].capitalize()} could not be compared. {problem}")
        return
    earlier, owed = comparison.differing(*MODEL_CHECKS), list(_open(comparison, name))
    for each in owed:
        each.hold(math.inf, 0.0)
        each.follows |= earlier if comparison.fails(comparison.findings) else set()
    alignment = comparison.passes.align_until_it_raises(name)
    certain = [each for each in alignment.diagnoses if each.patches and each.cause in ("padding", "pooling", "resize")]
    findings = comparison.diagnostician.of_pass(comparison, alignment, certain, "forward") if certain else []
    if not findings and not comparison.fails(comparison.findings):
        message = f"The port raises at an input size that the reference takes: {problem.__cause__}."
        fix = (
            "Take sizes from the input. If the port is meant for one size, say `fixed = true` under its [inputs.NAME]."
        )
        findings = [Finding("layer-shape", "error", "forward", message, fix, confirmed=True, where=places)]
    outcome.findings += [replace(each, check="forward").explaining(*owed) for each in findings]


def _as_far_as_it_goes(comparison: Comparison) -> Outcome:
    """An unfinished port lacks the rest of the reference; that is its next step, not a fault."""
    alignment, ledger, outcome = comparison.passes.align("eval").alignment, comparison.ledger, Outcome()
    last = max((unit.site.index for unit, takers in alignment.pairer.takers.items() if takers), default=-1)
    rest = [unit for unit in alignment.reference.units if unit.weights and unit.site.index > last]
    ends = {goal.end for goal in alignment.goals if rest}
    inner = [each for each in alignment.diagnoses if each.end not in ends and doubt.is_certain(alignment, each)]
    for finding in comparison.diagnostician.of_pass(comparison, alignment, inner, "forward"):
        outcome.observed(ledger.owe(finding.check, "the layers so far"), [finding])
    ledger.owe("forward", "the layers so far").compare(len(inner), 0)
    ledger.owe("forward", "the layers so far").follows |= comparison.differing("architecture")
    ledger.skip("weights", "", "--partial checks the layers alone.")
    if rest:
        outcome.next_layer = alignment.reference.name(rest[0])
    reason = f"Compared up to the reference's layer {outcome.next_layer}." if rest else "Run again without --partial."
    ledger.owe("forward", "the outputs").leave(reason)
    return outcome
