"""An L2 term in one side's loss against a weight decay in the other's optimizer, or a term in its step()."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from portproof.checks.updates.rule_findings import Rules, rule_findings
from portproof.checks.updates.sides import Sides
from portproof.checks.updates.step_terms import decays_in_step
from portproof.report.finding import Finding
from portproof.report.text import some_of


@dataclass(frozen=True)
class _Penalty:
    finding: Finding
    decays: dict[str, float]  # what the port's decay must have over the reference's, by the port's weight


def judge_rules(sides: Sides, measured: list[Rules]) -> list[Finding]:
    """The rules' findings. A `loss-missing` finding that a decay answers, rightly or not, gives way to them."""
    excess = {name: _excess(rules) for rules in measured for name in rules.pair.weights}
    penalties = list(_penalties(sides))
    ours, theirs = _in_steps(sides, penalties, excess)
    excess = {name: value + ours.get(name, 0.0) - theirs.get(name, 0.0) for name, value in excess.items()}
    # Answered: the side that lacks the term decays one of its weights more than the other does.
    penalties = [each for each in penalties if any(l2 * excess.get(name, 0.0) > 0 for name, l2 in each.decays.items())]
    findings: list[Finding] = []
    for rules in measured:
        members: dict[tuple[float, float], list[str]] = {}
        for name in rules.pair.weights:
            l2 = theirs.get(name, 0.0) + sum(penalty.decays.get(name, 0.0) for penalty in penalties)
            members.setdefault((float(f"{l2:.4g}"), ours.get(name, 0.0)), []).append(name)
        for terms, names in members.items():
            findings += rule_findings(sides, replace(rules, pair=replace(rules.pair, weights=tuple(names))), *terms)

    blamed = {name for finding in findings if finding.cause == "weight-decay" for name in finding.port}
    earlier = sides.comparison.findings
    for penalty in penalties:
        sides.comparison.ledger.owe("updates", "the whole check").stands_for(penalty.finding.explains)
        position = earlier.index(penalty.finding)
        earlier[position : position + 1] = [_note(sides, penalty, ours | theirs)] * blamed.isdisjoint(penalty.decays)
    return findings


def _penalties(sides: Sides) -> Iterator[_Penalty]:
    for finding in sides.comparison.findings:
        if finding.cause == "loss-missing" and (l2 := finding.evidence.get("l2")):
            held = l2["coefficients"]
            if l2["side"] == "port":
                decays = {name: -2 * held[name] for name in sides.pairs if name in held}
            else:
                pairs = sides.pairs.items()
                decays = {name: 2 * held[other] for name, others in pairs for other in others if other in held}
            yield _Penalty(finding, decays)


def _excess(rules: Rules) -> float:
    """How much more the port's optimizer decays than the reference's."""
    if rules.port is None or rules.reference is None:
        return 0.0
    return rules.port.l2 + rules.port.decay - rules.reference.l2 - rules.reference.decay


def _in_steps(
    sides: Sides, penalties: list[_Penalty], excess: Mapping[str, float]
) -> tuple[dict[str, float], dict[str, float]]:
    """The decays that the port's step() and the reference's add through their losses, both by the port's weight."""
    ours, known = decays_in_step(sides.port), sides.reference.decays_in_step
    if known is not None and "losses" in sides.comparison.passes.aligned:
        return ours, {name: known[other] for name, others in sides.pairs.items() for other in others if other in known}
    # The reference may have the same term where it can't be seen, so the port's counts only if it makes up a lack.
    lack = {name: sum(each.decays.get(name, 0.0) for each in penalties) - excess.get(name, 0.0) for name in ours}
    return {name: decay for name, decay in ours.items() if lack[name] > 0.05 * decay}, {}


def _note(sides: Sides, penalty: _Penalty, in_steps: Mapping[str, float]) -> Finding:
    has = penalty.finding.evidence["l2"]["side"]
    names = list(penalty.decays)
    is_decay = not all(name in in_steps for name in names)
    instead = "has the equivalent weight decay in its optimizer" if is_decay else "adds the same term in step()"
    message = (
        f"The {has} has an L2 term on {some_of(names)} in its loss, and the {'port' if has != 'port' else 'reference'} "
        f"{instead}. The totals differ by that term."
    )
    if is_decay and any(sides.port.weights.get(name, {}).get("clip") for name in names):
        message += " Clipping acts on the term's gradient but not on the decay."
    note = sides.finding("reparametrised", names, message, "", "note", where=penalty.finding.where)
    return replace(note, check=penalty.finding.check, evidence=penalty.finding.evidence if is_decay else {})
