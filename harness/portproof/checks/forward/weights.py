"""The weights check: each learnt weight of the reference has one partner, or is shown to have no effect."""

from __future__ import annotations

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.real import FLOOR, RealRun
from portproof.frontends.probe_values import probe_value
from portproof.mapping import doubt
from portproof.report.finding import Outcome
from portproof.report.text import some_of


def declare(comparison: Comparison) -> None:
    for name in _learnt(comparison):
        comparison.ledger.owe("weights", name)
    comparison.ledger.owe("weights", _SPARE)
    if comparison.passes.conversion:
        comparison.ledger.owe("weights", _STATED)


_SPARE = "the port's weights that have no partner"
_STATED = "what map_weights() returns"


def _learnt(comparison: Comparison) -> list[str]:
    return [name for name, weight in comparison.reference.weights.items() if weight.trainable]


def measure(comparison: Comparison, outcome: Outcome) -> None:
    """Once the model's passes are judged."""
    ledger, passes = comparison.ledger, [aligned.alignment for aligned in comparison.passes.aligned.values()]
    used = {node.name for alignment in passes for node in alignment.reference.graph.live if node.kind == "weight"}
    wrong = comparison.differing("architecture", "forward")
    for name in _learnt(comparison):
        owed, links = ledger.owe("weights", name), comparison.mapping.of_reference(name)
        owed.follows |= wrong
        if name not in used and not links:
            ledger.forget([owed.key])  # the model never reads it; a loss that does is judged by its own values
        else:
            # With probe values in the reference and outputs that agree, a weight with no partner has no effect.
            copies = {link.port.leaf.name for link in links if link.role == "same" and link.is_whole}
            owed.compare(max(len(copies), int(bool(links) or not wrong)), 1)
    _spare(comparison, {leaf.name for each in passes for leaf in doubt.left_over(each, each.port)})
    ledger.owe("weights", _SPARE).follows |= wrong
    if conversion := comparison.passes.conversion:
        # A result of the wrong shape for a layer of the wrong shape is that layer's fault.
        names = [
            *conversion.wrong,
            *(name for name in conversion.misshapen if not wrong or comparison.mapping.of_port(name)),
        ]
        outcome.observed(ledger.owe("weights", _STATED), [conversion.finding(names)] if names else [])


def _spare(comparison: Comparison, names: set[str]) -> None:
    """A layer that the reference lacks may start as the identity, and so hide until it learns."""
    owed, observed = comparison.ledger.owe("weights", _SPARE), comparison.reference.observed("eval", "probe")
    if not names or observed is None:
        owed.compare(len(names), 0)
        return
    still, moved = (RealRun(comparison, "eval", "probe", observed) for _ in range(2))
    moved.weights = {
        **moved.weights,
        **{name: probe_value(name, comparison.port.built[name].detach(), 0) for name in names},
    }
    for path, value in still.result(0).outputs.items():
        owed.compare(
            moved.result(0).outputs[path].numpy(), value.numpy(), 10 * max(FLOOR, torch.finfo(comparison.precision).eps)
        )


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
    # A neuron's own weights are in no graph, and neither are those of a loss that could not be recorded.
    is_seen = "losses" in comparison.passes.aligned or not comparison.port.functions.has("losses")
    if idle and is_seen and comparison.settings.time is None:
        outcome.remarks.append(f"The port never uses {some_of(list(dict.fromkeys(idle)), 3)}.")
    return outcome
