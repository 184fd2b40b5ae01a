"""The `state` check, on the real port: calls don't depend on earlier calls, nor samples on their neighbours."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from portproof.checks.preprocessing.with_model import fed
from portproof.checks.references import TorchReference, tensors
from portproof.checks.state.batching import is_plainly_sound, mixing_finding, size_findings
from portproof.checks.state.carried import shared_state, unwanted_state
from portproof.checks.state.running import Runner
from portproof.errors import UserError
from portproof.report.finding import Finding, Outcome
from portproof_shared.conduct import Arrays, Conduct, history_batches, mixes, observe

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

CHECK = "state"
# Mistakes in the forward pass that can also mix the batch, or tie the port to one batch size.
MIXING_CAUSES = {"axis", "layout", "mode", "recurrent", "norm-statistic", "mask", "extra-layer", "batch-mixing"}


def check(comparison: Comparison) -> Outcome:
    # Some models need gradients inside their forward; over many time steps they would only take memory.
    with torch.set_grad_enabled(comparison.settings.time is None):
        return _outcome(fed(comparison))


def _outcome(comparison: Comparison) -> Outcome:
    batch = comparison.reference.batch("eval")
    batch = {name: batch[name] for name in (*comparison.reference.input_names, *batch)}
    try:
        conduct = _reference_conduct(comparison, batch)
    except UserError as error:
        return Outcome(incomplete={CHECK: str(error)})
    runner = Runner(comparison.port, comparison.port_batch)
    # With the weights as built, a layer's state or its neighbours may be too faint to see in the output.
    # Spiking neurons are calibrated to the weights as built, and would fall silent or saturate with others.
    comparison.port.load(comparison.weights("built" if comparison.settings.time else "probe"))
    (first,) = runner.calls([batch])

    outcome, is_sound = Outcome(), not conduct.history and is_plainly_sound(runner, batch, first)
    errors = [finding for finding in comparison.findings if finding.severity == "error"]
    # What an earlier finding explains is not reported again: a norm left in training mode also keeps state.
    explains_state = [finding for finding in errors if finding.cause == "mode"]
    explains_mixing = [finding for finding in errors if finding.cause in MIXING_CAUSES]
    if conduct.history:
        found = shared_state(runner, history_batches(batch), conduct.history)
        outcome.remarks.append(f"The reference keeps state, so {len(conduct.history)} calls in a row were compared.")
        if found is None and not comparison.fails(errors):
            outcome.incomplete[CHECK] = "The reference keeps state, but the outputs already differ on the first call."
    else:
        found = [] if is_sound else unwanted_state(runner, batch, first)
    if found and explains_state:
        outcome.remarks += _put_down_to(comparison, explains_state, "The output depends on earlier calls")
    else:
        outcome.findings += found or []

    is_mixed = not is_sound and conduct.mixes is False and mixes(runner.calls, batch, first)
    if conduct.mixes is None or is_mixed is None:
        outcome.remarks.append("Batch mixing was not compared: a side is random, or takes no other batch.")
    if is_mixed and explains_mixing:
        outcome.remarks += _put_down_to(comparison, explains_mixing, "A sample's result depends on its neighbours")
    elif is_mixed:
        outcome.findings += _in_place_of_others(comparison, mixing_finding(runner, batch))
    elif conduct.takes_one and not comparison.fails(explains_mixing):
        outcome.findings += size_findings(runner, batch, first)
    return outcome


def _put_down_to(comparison: Comparison, causes: list[Finding], seen: str) -> list[str]:
    """A port that passes must not do so in silence."""
    return [] if comparison.fails(causes) else [f"{seen}. That was put down to the accepted `{causes[0].cause}`."]


def _reference_conduct(comparison: Comparison, batch: Arrays) -> Conduct:
    reference = comparison.reference
    if isinstance(reference, TorchReference):
        program = reference.program
        if comparison.settings.time is None:
            program.load({name: torch.as_tensor(reference.value(name, "probe")) for name in reference.weights})
        try:
            return observe(Runner(program, tensors).calls, batch)
        finally:
            program.restore()
    section = reference.trace.section(CHECK) or {"failure": "The trace was recorded without this check."}
    if "failure" in section:
        raise UserError(section["failure"])
    history = [
        {path: reference.trace.array(f"state/{index}/{path}") for path in paths}
        for index, paths in enumerate(section["history"])
    ]
    return Conduct(history, section["mixes"], section["takes_one"])


def _in_place_of_others(comparison: Comparison, mixing: Finding) -> list[Finding]:
    """One mistake is one finding: the mixing explains a guess at its line, and gives way to a diagnosis there."""
    lines = set(mixing.where[:2])
    here = [f for f in comparison.findings if f.severity == "error" and lines & set(f.where[:3])]
    if any(finding.confirmed for finding in here):
        return []
    comparison.findings[:] = [finding for finding in comparison.findings if finding not in here]
    return [mixing]
