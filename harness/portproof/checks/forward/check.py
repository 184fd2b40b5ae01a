"""The architecture, weights and forward checks: one sweep of each pass serves all three."""

from __future__ import annotations

from dataclasses import replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.forward import architecture, statistics, table
from portproof.checks.judging import judge
from portproof.checks.passes import AlignedPass
from portproof.diagnose import folding
from portproof.diagnose.randomness import SAMPLING
from portproof.errors import UserError
from portproof.report.finding import Finding, Outcome
from portproof.report.text import some_of


def check(comparison: Comparison) -> Outcome:
    outcome, reference = Outcome(), comparison.reference
    first = comparison.passes.align("eval")
    if not comparison.options.pictures:
        first.sweep.release()
    judge(comparison, first, "forward", outcome)
    outcome.layers = table.rows(first, comparison.options.pictures)
    first.sweep.release()
    if comparison.options.partial:
        return _as_far_as_it_goes(first, outcome)
    outcome.findings = [_with_unused_module(comparison, first, finding) for finding in outcome.findings]
    outcome.findings += architecture.notes(first.alignment, first.cancelled)
    if first.lacks_extremes:
        outcome.remarks.append(
            "The reference gives NaN on some probes, so a wrong epsilon or a missing clip may have gone unseen."
        )
    if comparison.precision != torch.float32:
        name = str(comparison.precision).removeprefix("torch.")
        outcome.remarks.append(f"Layers were compared in float32; the real models, to the rounding of {name}.")
    if "forward" in comparison.options.checks:
        _training_mode(comparison, first, outcome)
        if "resized" in reference.passes and not first.alignment.excused:
            _second_size(comparison, outcome)
    if comparison.fails([finding for finding in outcome.findings if finding.check == "architecture"]):
        reason = "The outputs can't agree before the architecture is mended. Every other part was compared alone."
        outcome.incomplete.setdefault("forward", reason)
    return outcome


def _training_mode(comparison: Comparison, first: AlignedPass, outcome: Outcome) -> None:
    reference = comparison.reference
    if "train" in reference.failed:
        outcome.incomplete["forward"] = f"The reference fails in training mode. {reference.failed['train']}"
        return
    if "train" not in reference.passes:
        outcome.remarks.append(f"Training mode was not compared. {reference.absent.get('train', '')}".strip())
        return
    comparison.options.progress("Comparing training mode")
    try:
        aligned = comparison.passes.align("train")
    except UserError as problem:
        outcome.incomplete["forward"] = f"Training mode could not be compared. {problem}"
        return
    roles = {leaf.name: role for unit in first.alignment.port.units for leaf, role in unit.leaves.items()}
    # A norm in the wrong place stores other statistics too.
    moved = [each for each in outcome.findings if each.cause in ("wiring", "layer-order") and comparison.fails([each])]
    misplaced = {layer for each in moved for layer in each.port}
    stored = {
        name: role
        for name, role in roles.items()
        if role in ("mean", "variance") and first.alignment.port.weights[name].layer not in misplaced
    }
    drifts = [folding.Located(each, aligned.alignment) for each in statistics.differences(aligned.sweep, stored)]
    aligned.sweep.release()
    judge(comparison, aligned, "forward", outcome)
    if not any(SAMPLING in (each.port_does, each.reference_does) for each in aligned.alignment.diagnoses):
        outcome.findings = [_as_a_mode(finding) for finding in outcome.findings]
    for finding in folding.findings(drifts, "forward"):
        outcome.findings.append(replace(finding, severity="warning") if finding.cause == "framework" else finding)


def _as_a_mode(finding: Finding) -> Finding:
    """Noise that one side lacks in evaluation mode, when both have it in training."""
    if SAMPLING not in (finding.port_does, finding.reference_does):
        return finding
    is_ours = finding.port_does == SAMPLING
    message = (
        f"Only the {'port' if is_ours else 'reference'} adds noise in evaluation mode, at {some_of(finding.port, 2)}."
    )
    fix = "Add the noise only if self.training." if is_ours else "Add the noise whatever self.training is."
    return replace(finding, cause="mode", check="forward", message=message, fix=fix)


def _second_size(comparison: Comparison, outcome: Outcome) -> None:
    comparison.options.progress("Comparing a second input size")
    try:
        aligned = comparison.passes.align("resized")
    except UserError:
        outcome.remarks.append("The reference also takes inputs of another size, and the port does not.")
        return
    aligned.sweep.release()
    count = len(outcome.findings)
    judge(comparison, aligned, "forward", outcome)
    shapes = ", ".join(
        str(comparison.reference.batch("resized")[name].shape) for name in comparison.reference.input_names
    )
    outcome.findings[count:] = [
        replace(each, message=f"{each.message} It shows with inputs of shape {shapes}.")
        for each in outcome.findings[count:]
    ]


def _with_unused_module(comparison: Comparison, first: AlignedPass, finding: Finding) -> Finding:
    """A missing layer is often built, and then left out of forward, or called for nothing."""
    graph = first.alignment.port.graph
    used = {node.name for node in graph.leaves("weight")}
    idle = [weight for weight in comparison.port.weights.values() if weight.name not in used]
    wanted = [
        sorted(weight.shape) for weight in comparison.reference.weights.values() if weight.layer in finding.reference
    ]
    idle = [weight for weight in idle if sorted(weight.shape) in wanted]
    layers = list(dict.fromkeys(weight.layer for weight in idle))
    if finding.cause != "missing-layer" or not layers:
        return finding
    read = {item.name: node.origin for node in graph.discarded for item in node.inputs if item.kind == "weight"}
    calls = {weight.layer: read[weight.name] for weight in idle if weight.name in read}
    if calls:
        last = max(calls.values(), key=lambda origin: origin.number)
        return replace(
            finding,
            fix=f"The port calls {some_of(list(calls), 2)}, but no output depends on the result. Pass it on.",
            where=folding.interleaved([finding.where, last.places[:1]]),
        )
    return replace(
        finding, fix=f"{finding.fix} The port builds {some_of(layers, 2)}, of that shape, but never calls it."
    )


def _as_far_as_it_goes(first: AlignedPass, outcome: Outcome) -> Outcome:
    """An unfinished port lacks the rest of the reference; that is its next step, not a fault."""
    alignment = first.alignment
    last = max((unit.site.index for unit, takers in alignment.pairer.takers.items() if takers), default=-1)
    rest = [unit for unit in alignment.reference.units if unit.weights and unit.site.index > last]
    if rest:
        outcome.next_layer = alignment.reference.name(rest[0])
        ends = {goal.end for goal in alignment.goals}
        inner = [each for each in (*architecture.misfits(alignment), *alignment.diagnoses) if each.end not in ends]
        outcome.findings = folding.findings([folding.Located(each, alignment) for each in inner], "forward")
        outcome.incomplete = {"forward": f"Compared up to the reference's layer {outcome.next_layer}."}
    return outcome


def coverage(comparison: Comparison) -> Outcome:
    """Once every pass is aligned: how many of the reference's weights in use have a partner."""
    passes = [aligned.alignment for aligned in comparison.passes.aligned.values()]
    used = {node.name for alignment in passes for node in alignment.reference.graph.leaves("weight")}
    used |= {link.reference.leaf.name for link in comparison.mapping.links}
    paired = {name for name in used if comparison.mapping.of_reference(name)}
    outcome = Outcome(coverage={"reference_weights": len(used), "paired_weights": len(paired)})
    called = {node.name for alignment in passes for node in alignment.port.graph.leaves("weight")}
    idle = [
        weight.layer for weight in comparison.port.weights.values() if weight.trainable and weight.name not in called
    ]
    if idle and comparison.settings.time is None:  # a neuron's own weights are in no graph
        outcome.remarks.append(f"The port never uses {some_of(list(dict.fromkeys(idle)), 3)}.")
    lacking = sorted(name for name in used - paired if comparison.reference.weights[name].trainable)
    if lacking and comparison.fails([finding for finding in comparison.findings if finding.check == "architecture"]):
        outcome.incomplete["weights"] = f"The port has no place for {some_of(lacking, 3)}."
    return outcome
