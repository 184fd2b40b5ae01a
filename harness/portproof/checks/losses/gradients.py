"""The gradients check: which weights learn, and from what."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from portproof.align.matching import magnitude
from portproof.causes import folding
from portproof.checks.comparison import Comparison
from portproof.checks.forward import end_to_end
from portproof.checks.losses import gradient_causes
from portproof.checks.losses.backward import Backward, Gradients
from portproof.checks.passes import AlignedPass
from portproof.checks.references import gradient_values, tensors
from portproof.errors import UserError
from portproof.record.program import each_of
from portproof.record.replay import ReplayError
from portproof.report.finding import Finding, Outcome
from portproof.report.text import some_of
from portproof_tf.probes import sample_cells

TOLERANCE = 2e-4
# End to end, one flipped ReLU moves a deep network's gradients by per cents, so only a gross difference counts there.
GROSS = 0.25


def check(comparison: Comparison, aligned: AlignedPass, outcome: Outcome) -> dict[object, float]:
    """Adds to `outcome`, and returns each goal's share of the reference's gradient."""
    sweep, alignment = aligned.sweep, aligned.alignment
    comparison.options.progress("Comparing gradients")
    goals = [goal for goal in alignment.goals if not goal.name]
    if comparison.reference.gradient_failure or not goals or alignment.excused:
        why = "The losses could not be compared throughout."
        outcome.incomplete["gradients"] = comparison.reference.gradient_failure or why
        return {}
    tolerance = max(TOLERANCE, comparison.settings.tolerance.get("gradients", 0), 10 * aligned.tolerance)
    try:
        backward = Backward(sweep, goals)
        ours = backward.port()
        is_followed = not alignment.reference.graph.leaves("opaque")
        if is_followed and any(backward.mismatches(ours, tolerance)):
            precise = Backward(sweep, goals, torch.float64)
            if mismatches := list(precise.mismatches(precise.port(), tolerance)):
                located = [
                    folding.Located(each, alignment) for each in gradient_causes.explain(precise, mismatches, tolerance)
                ]
                outcome.findings += folding.findings(located, "gradients")
    except (ReplayError, RuntimeError) as problem:
        outcome.incomplete["gradients"] = f"The backward pass could not be replayed: {problem}"
        return {}
    outcome.findings += _frozen_on_one_side(comparison, backward)
    if not any(each.severity == "error" for each in (*comparison.findings, *outcome.findings) if each.check != "init"):
        try:
            outcome.findings += _end_to_end(comparison, aligned)
        except UserError as problem:
            outcome.incomplete["gradients"] = str(problem)
    sizes = [_size(backward, gradients) for gradients in backward.reference]
    return {group[0].end: size / sum(sizes) for group, size in zip(backward.groups, sizes, strict=True) if sum(sizes)}


def _size(backward: Backward, gradients: Gradients) -> float:
    is_learnt = backward.sweep.alignment.reference.is_trainable
    return float(
        sum(magnitude(value) ** 2 for node, value in gradients.items() if node.kind == "weight" and is_learnt(node))
        ** 0.5
    )


def _frozen_on_one_side(comparison: Comparison, backward: Backward) -> Iterator[Finding]:
    port, reference = comparison.port, comparison.reference
    optimizers = each_of(port.optimizer)
    optimized = {
        id(tensor) for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]
    }
    weights = port.weights
    found: dict[bool, dict[str, str]] = {True: {}, False: {}}
    for link, (ours, theirs) in backward.leaves.items():
        learns = weights[ours.name].trainable
        reached = any(theirs in gradients and bool(gradients[theirs].any()) for gradients in backward.reference)
        # A weight that no optimizer holds is as good as frozen.
        is_idle = learns and bool(optimizers) and id(port.tensor(ours.name)) not in optimized
        if link.role == "same" and reached and not is_idle and learns != reference.weights[theirs.name].trainable:
            found[learns][ours.name] = reference.weights[theirs.name].layer
    for learns, names in found.items():
        if names:
            layers = tuple(dict.fromkeys(weights[name].layer for name in names))
            does = ("trains them", "keeps them frozen")[:: 1 if learns else -1]
            lines = [
                (*port.frozen_at(name)[:2], *port.made_at(port.built[name]), *port.constructed(name)) for name in names
            ]
            yield Finding(
                "trainable", "error", "gradients",
                f"The weights of {some_of(layers, 2)} are frozen in the {'reference' if learns else 'port'} only.",
                (
                    "Call .requires_grad_(False) on them." if learns else "Let them learn: do not set "
                    "requires_grad to False."
                ),
                True, layers, tuple(dict.fromkeys(names.values())), folding.interleaved(dict.fromkeys(lines)),
                does[0], does[1],
            )  # fmt: skip


def _end_to_end(comparison: Comparison, aligned: AlignedPass) -> Iterator[Finding]:
    """The user's own backward pass, with its hooks, against the real framework's."""
    observed = comparison.reference.observed("losses", "probe")
    if observed is None or any(
        link.reference.leaf.name not in observed.draws for link in aligned.alignment.draws.links
    ):
        return
    weights, expected = comparison.weights("probe"), tensors(observed.gradients)

    def run(values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with end_to_end.real_port(comparison, aligned, values, observed) as terms:
            gradients = {
                name: value.cpu().float() for name, value in gradient_values(comparison.port, terms["total"]).items()
            }
        return _sampled(comparison, gradients, expected)

    ours = run(weights)
    floor = 1e-3 * max((magnitude(value) for value in expected.values()), default=0.0)
    errors = {
        name: magnitude(value - expected[name]) / (magnitude(expected[name]) + floor + 1e-30)
        for name, value in ours.items()
    }
    if not any(error > GROSS for error in errors.values()):
        return
    again = run({name: end_to_end.nudged(name, value) for name, value in weights.items()})
    noise = max(magnitude(again[name] - value) / (magnitude(value) + floor + 1e-30) for name, value in ours.items())
    wrong = [name for name, error in errors.items() if error > max(GROSS, end_to_end.NOISE_FACTOR * noise)]
    names = [link.port.leaf.name for name in wrong for link in comparison.mapping.of_reference(name)[:1]]
    if names:
        yield Finding(
            "gradient", "error", "gradients",
            f"The real backward pass gives other gradients than the reference's for {some_of(names, 2)}.",
            (
                "Look for a gradient hook (register_hook, register_full_backward_hook), or a weight read "
                "with .item() or .numpy()."
            ),
            True, tuple(names), tuple(wrong), folding.interleaved([comparison.port.constructed(names[-1])]),
            error=max(errors[name] for name in wrong),
        )  # fmt: skip


def _sampled(
    comparison: Comparison, ours: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The port's gradients at the cells of the reference's weights that the trace holds."""
    found, weights = {}, comparison.port.weights
    for name in expected:
        links = [link for link in comparison.mapping.of_reference(name) if link.role == "same"]
        if links and all(weights[link.port.leaf.name].trainable for link in links):
            flat = torch.zeros(links[0].reference.leaf.size)
            for link in (link for link in links if link.port.leaf.name in ours):
                link.reference.write(flat, link.port.read(ours[link.port.leaf.name]))
            found[name] = flat[sample_cells(len(flat))]
    return found
