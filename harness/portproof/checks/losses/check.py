"""The losses check: every term side by side, each judged on the reference's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.judging import judge
from portproof.checks.losses import gradients, unrecorded
from portproof.checks.losses.swaps import as_one_swap
from portproof.checks.passes import AlignedPass
from portproof.diagnose.code import in_words, number
from portproof.diagnose.folding import interleaved, places_of
from portproof.diagnose.order import SWAPPED_OUTPUTS
from portproof.errors import UserError
from portproof.ir.node import Graph, Node, ancestry
from portproof.ir.replay import Replay, ReplayError
from portproof.mapping.sweep import Sweep
from portproof.mapping.terms import Addend, Terms, contribution, summed
from portproof.observe.spelling import spelt
from portproof.report.finding import Finding, LossRow, Outcome


def check(comparison: Comparison) -> Outcome:
    outcome = Outcome()
    aligned = _aligned(comparison, outcome)
    if aligned is None:
        return outcome
    terms = aligned.goals
    assert isinstance(terms, Terms)
    terms(aligned.sweep)
    lone = list(_lone_terms(comparison, aligned.sweep, terms))
    judge(comparison, aligned, "losses", outcome, whole=not lone)
    if not lone and (swap := as_one_swap(aligned, outcome.findings)):
        outcome.findings = [each for each in outcome.findings if not each.cause.startswith("loss-")]
        is_told = any(each.diagnosis.alike == SWAPPED_OUTPUTS for each in comparison.located)
        if is_told and comparison.fails(comparison.findings):
            outcome.incomplete["losses"] = "The loss is given the outputs in the wrong order. Mend that first."
        else:
            outcome.findings.insert(0, swap)
    outcome.findings += lone
    outcome.remarks += _idle_terms(aligned.sweep, terms)
    if any(aligned.sweep.is_excused(goal.end) for goal in aligned.alignment.goals):
        outcome.incomplete.setdefault("losses", "The network's output has another shape, so its loss was not compared.")
    shares = gradients.check(comparison, aligned, outcome) if "gradients" in comparison.options.checks else {}
    unrecorded.check(comparison, aligned, outcome)
    outcome.losses = _rows(aligned.sweep, terms, shares)
    return outcome


def _aligned(comparison: Comparison, outcome: Outcome) -> AlignedPass | None:
    reference, has_losses = comparison.reference, comparison.port.functions.has("losses")
    reasons, reason = outcome.incomplete, ""
    if not has_losses and reference.losses_source != "function":
        compiled = "The reference is compiled; define losses() in port.py to compare its loss."
        reasons, reason = outcome.skipped, compiled if reference.losses_source else "Neither side defines losses()."
    elif not has_losses:
        reason = "The reference defines losses(), and the port does not. Add it to port.py."
    elif "losses" in reference.failed:
        reason = reference.failed["losses"]
    elif reference.losses_source is None:
        reason = "The port defines losses(), and the reference does not. Add it to reference.py, or compile the model."
    elif "losses" not in reference.passes:
        reason = reference.absent.get("losses", "The trace holds no losses. Record it again with every check.")
    else:
        try:
            return comparison.passes.align("losses")
        except UserError as problem:
            reason = str(problem)
    reasons.update(losses=reason, gradients=reason if reasons is outcome.skipped else "The losses were not compared.")
    return None


def _naming(graph: Graph) -> Callable[[Sequence[Addend]], str]:
    """Gives the most specific of the user's names that covers some addends."""
    names: dict[Node, tuple[int, str]] = {}
    for name, output in sorted(graph.outputs.items(), key=lambda item: item[1].index):
        inside, boundary = ancestry([output], lambda node: node.size > 1)
        for node in (*inside, *boundary):
            names.setdefault(node, (output.index, name))
    return lambda parts: min((names[part.node] for part in parts if part.node in names), default=(0, "total"))[1]


def _idle_terms(sweep: Sweep, terms: Terms) -> Iterator[str]:
    """A hinge, say, may be at rest on the probe, and not in training."""
    for side, parts in (("reference", terms.only_reference), ("port", terms.only_port)):
        graph = getattr(sweep.alignment, side).graph
        idle = [each for each in parts if each.factor and each.node not in graph.static]
        if idle := [each for each in idle if contribution(sweep, [each]) == 0]:
            name = _naming(graph)(idle)
            yield f'Only the {side} has the loss term "{name}". It is 0 on the probe, so it was not judged.'


def _lone_terms(comparison: Comparison, sweep: Sweep, terms: Terms) -> Iterator[Finding]:
    alignment = sweep.alignment
    for side, parts in (("reference", terms.only_reference), ("port", terms.only_port)):
        graph = getattr(alignment, side).graph
        name_of = _naming(graph)
        groups: dict[tuple[str, bool], list[Addend]] = {}
        for part in parts:
            if contribution(sweep, [part]) != 0 and not (side == "port" and sweep.is_excused(part.node)):
                groups.setdefault((name_of([part]), part.node in graph.static), []).append(part)
        for (name, is_penalty), group in groups.items():
            what = (
                "a penalty on the weights"
                if is_penalty
                else in_words(ancestry([group[0].node], lambda node: node.is_leaf)[0][-5:])
            )
            value = number(float(f"{contribution(sweep, group):.3g}"))
            squares = _squares(sweep, group) if is_penalty else {}
            places = [places_of(part.weighted_at) for part in group] if side == "port" else []
            if side == "port":
                message, fix = (
                    f"The port's loss has a term that the reference's lacks: \"{name}\" ({what}).",
                    "Leave it out of the total.",
                )
            else:
                message = f"The reference's loss has a term that the port's lacks: \"{name}\" ({what})."
                fix = f"Add {_as_code(comparison, squares)} to the loss." if squares else "Add it to the total."
            does = (f"adds {value} for it", "has no such term")[:: 1 if side == "port" else -1]
            total = alignment.port.graph.outputs["total"]
            yield Finding(
                "loss-missing", "error", "losses", message, fix, True,
                port=(name,) * (side == "port"),
                reference=(name,) * (side == "reference"),
                where=interleaved([*places, total.origin.places, [comparison.port.functions.place("losses")]]),
                port_does=does[0],
                reference_does=does[1],
                evidence={"l2": {"side": side, "coefficients": squares}} if squares else {},
            )  # fmt: skip


def _squares(sweep: Sweep, parts: Sequence[Addend]) -> dict[str, float]:
    """If the addends are c * sum(w ** 2) for some weights: each one's c."""
    total = summed(parts)
    leaves = ancestry([total], lambda node: node.kind == "weight")[1]
    values = {leaf: sweep.value(leaf).detach().requires_grad_() for leaf in leaves}
    try:
        result = Replay(values.get).value(total)
    except ReplayError:  # it reads a draw too, so it is no plain penalty
        return {}
    if not result.requires_grad:
        return {}
    found = {}
    for (leaf, value), slope in zip(
        values.items(), torch.autograd.grad(result, list(values.values()), materialize_grads=True), strict=True
    ):
        found[leaf.name] = float((slope * value.detach()).sum() / value.detach().square().sum()) / 2
        if not torch.allclose(slope, 2 * found[leaf.name] * value, rtol=1e-3, atol=1e-12):
            return {}
    return found


def _as_code(comparison: Comparison, squares: dict[str, float]) -> str:
    def weight(name: str) -> str:
        links = comparison.mapping.of_reference(name)
        return spelt(comparison.port.model, links[0].port.leaf.name) if links else name

    parts = [f"{number(c)} * {weight(name)}.square().sum()" for name, c in list(squares.items())[:3]]
    return " + ".join(parts) + f" and {len(squares) - 3} more like it" * (len(squares) > 3)


def _rows(sweep: Sweep, terms: Terms, shares: dict[object, float]) -> list[LossRow]:
    port, reference = sweep.alignment.port.graph, sweep.alignment.reference.graph
    partners: dict[str, str] = {name: name for name in (*terms.shared, "total")}
    share_of: dict[str, float] = {}
    port_name, reference_name = _naming(port), _naming(reference)
    for goal in sweep.alignment.goals:
        ours, theirs = terms.parts[goal.end]
        name = reference_name(theirs)
        if port_name(ours) != "total":
            partners.setdefault(name, port_name(ours))
        if goal.end in shares:
            share_of[name] = share_of.get(name, 0.0) + shares[goal.end]
    # The port's own arithmetic, unmended, on the reference's network outputs.
    plain = Replay(
        lambda node: sweep.value(node) if node.is_leaf or (node.origin.in_model and node in sweep.cuts) else None
    )

    def ours_named(name: str | None) -> float | None:
        try:
            return None if name is None else float(plain.value(port.outputs[name]))
        except ReplayError:
            return None

    rows = []
    for name, node in reference.outputs.items():
        theirs_value, ours_value = float(sweep.value(node)), ours_named(partners.get(name))
        ratio = (
            ours_value / theirs_value
            if ours_value is not None and theirs_value and math.isfinite(theirs_value)
            else None
        )
        rows.append(LossRow(name, theirs_value, ours_value, partners.get(name), ratio, share_of.get(name)))
    rows += [LossRow(name, None, ours_named(name), name) for name in port.outputs if name not in partners.values()]
    return sorted(rows, key=lambda row: row.name == "total")
