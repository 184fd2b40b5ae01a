"""The gradients check: which weights learn, and from what."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.losses import gradient_causes
from portproof.checks.losses.backward import Backward
from portproof.checks.passes import AlignedPass
from portproof.diagnose import folding
from portproof.ir.replay import ReplayError
from portproof.observe.record.program import each_of
from portproof.report.finding import Finding, Outcome
from portproof.report.text import some_of

TOLERANCE = 2e-4
# In float64 both sides' weights take four times the model's memory, so a larger model gets a wider limit instead.
PRECISE_UP_TO, COARSE = 250_000_000, 1e-2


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
        frozen, shares = list(_frozen_on_one_side(comparison, backward)), _shares(backward)
        is_followed = not alignment.reference.graph.leaves("opaque")
        mismatches = list(backward.mismatches(backward.port(), tolerance)) if is_followed else []
        if mismatches and sum(value.numel() for value in comparison.port.built.values()) <= PRECISE_UP_TO:
            del backward
            backward = Backward(sweep, goals, torch.float64)
            mismatches = list(backward.mismatches(backward.port(), tolerance))
        elif mismatches:
            tolerance = max(tolerance, COARSE)
            mismatches = [each for each in mismatches if not each.error <= tolerance]
            outcome.remarks.append(f"The model is too large for float64, so gradients were held to {tolerance:g}.")
        diagnoses = gradient_causes.explain(backward, mismatches, tolerance) if mismatches else []
    except (ReplayError, RuntimeError) as problem:
        outcome.incomplete["gradients"] = f"The backward pass could not be replayed: {problem}"
        return {}
    outcome.findings += folding.findings([folding.Located(each, alignment) for each in diagnoses], "gradients")
    outcome.findings += frozen
    return shares


def _shares(backward: Backward) -> dict[object, float]:
    """Known only for terms that were compared one by one."""
    is_learnt = backward.sweep.alignment.reference.is_trainable
    sizes = [math.hypot(*(size for leaf, size in each.sizes.items() if is_learnt(leaf))) for each in backward.reference]
    total, pairs = sum(sizes), zip(backward.groups, sizes, strict=True)
    return {group[0].end: size / total for group, size in pairs if len(group) == 1 and total}


def _frozen_on_one_side(comparison: Comparison, backward: Backward) -> Iterator[Finding]:
    port, reference = comparison.port, comparison.reference
    # A wrapper of the user's own may have no groups; `updates` then sees what it steps.
    groups = [group for optimizer in each_of(port.optimizer) for group in getattr(optimizer, "param_groups", ())]
    optimized = {id(tensor) for group in groups for tensor in group["params"]}
    weights = port.weights
    found: dict[bool, dict[str, str]] = {True: {}, False: {}}
    for link, (ours, theirs) in backward.leaves.items():
        learns = weights[ours.name].trainable
        reached = any(gradients.sizes.get(theirs) for gradients in backward.reference)
        # A weight that no optimizer holds is as good as frozen.
        is_idle = learns and bool(groups) and id(port.tensor(ours.name)) not in optimized
        if link.role == "same" and reached and not is_idle and learns != reference.weights[theirs.name].trainable:
            found[learns][ours.name] = reference.weights[theirs.name].layer
    for learns, names in found.items():
        if names:
            layers = tuple(dict.fromkeys(weights[name].layer for name in names))
            does = ("trains them", "keeps them frozen")[:: 1 if learns else -1]
            by_lines = {(*port.frozen_at(name)[:2], *port.made_at(port.built[name])): name for name in names}
            lines = [(*places, *port.constructed(name)) for places, name in [*by_lines.items()][: folding.MAX_PLACES]]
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
