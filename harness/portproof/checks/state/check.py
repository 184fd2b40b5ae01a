"""The `state` check, on the real port: calls don't depend on earlier calls, nor samples on their neighbours."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import torch

from portproof.checks.state.batching import is_plainly_sound, mixing_finding, size_findings
from portproof.checks.state.carried import shared_state, unwanted_state
from portproof.ir.reference import WeightSet
from portproof.observe.calls import Runner
from portproof.report.finding import Finding, Outcome
from portproof_shared.behaviour import history_batches, mixes

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

CHECK = "state"
# Mistakes in the forward pass that can also mix the batch, or tie the port to one batch size.
MIXING_CAUSES = {"axis", "layout", "mode", "recurrent", "norm-statistic", "mask", "extra-layer", "batch-mixing"}


_CALLS, _NEIGHBOURS, _SIZES = "one call after another", "a sample among other neighbours", "smaller batches"


def declare(comparison: Comparison) -> None:
    for subject in (_CALLS, _NEIGHBOURS, _SIZES):
        comparison.ledger.owe(CHECK, subject)


def check(comparison: Comparison) -> Outcome:
    # Some models need gradients inside their forward; over many time steps they would only take memory.
    with torch.set_grad_enabled(comparison.settings.time is None):
        return _outcome(comparison)


def _outcome(comparison: Comparison) -> Outcome:
    ledger, batch = comparison.ledger, comparison.reference.batch("eval")
    batch = {name: batch[name] for name in (*comparison.reference.input_names, *batch)}
    runner = Runner(comparison.port, comparison.port_batch)
    # With the weights as built, a layer's state or its neighbours may be too faint to see in the output.
    # Spiking neurons are calibrated to the weights as built, and would fall silent or saturate with others.
    which: WeightSet = "built" if comparison.settings.time else "probe"
    behaviour = comparison.reference.behaviour(batch, which)
    comparison.port.load(comparison.weights(which))
    (first,) = runner.calls([batch])
    outcome, is_sound = Outcome(), not behaviour.history and is_plainly_sound(runner, batch, first)
    errors = [finding for finding in comparison.findings if finding.severity == "error"]

    def observed(subject: str, seen: list[Finding], causes: Collection[str]) -> None:
        """What an earlier finding explains is not told again: a norm left in training mode also keeps state."""
        lines = {place for finding in seen for place in finding.where[:2]}
        same = [
            each
            for each in errors
            if each.cause in causes or (comparison.fails([each]) and lines & set(each.where[:3]))
        ]
        owed = ledger.owe(CHECK, subject)
        owed.compare(len(seen), 0)
        owed.follows |= {key for finding in same for key in finding.explains}
        outcome.findings += [] if owed.follows else [finding.explaining(owed) for finding in seen]

    if not behaviour.history:
        kept = [] if is_sound else unwanted_state(runner, batch, first, comparison.mapping.pairs)
        observed(_CALLS, kept, ("mode",))
    elif (found := shared_state(runner, history_batches(batch), behaviour.history)) is None:
        ledger.owe(CHECK, _CALLS).leave("The reference keeps state, but the outputs already differ on the first call.")
    else:
        observed(_CALLS, found, ("mode",))

    is_mixed = not is_sound and behaviour.mixes is False and mixes(runner.calls, batch, first)
    if behaviour.mixes is not False:
        why = "mixes its samples itself" if behaviour.mixes else "is random, or takes no other batch"
        ledger.skip(CHECK, _NEIGHBOURS, f"The reference {why}.")
    elif is_mixed is None:
        ledger.owe(CHECK, _NEIGHBOURS).leave("The port raises on other samples, which the reference takes.")
    else:
        observed(_NEIGHBOURS, [mixing_finding(runner, batch)] if is_mixed else [], MIXING_CAUSES)
    if not behaviour.takes_one:
        ledger.skip(CHECK, _SIZES, "The reference takes no batch of one, or has no batch axis in its output.")
    elif is_mixed:
        ledger.skip(CHECK, _SIZES, "The port mixes its samples.")
    else:
        observed(_SIZES, size_findings(runner, batch, first), MIXING_CAUSES)
    return outcome
