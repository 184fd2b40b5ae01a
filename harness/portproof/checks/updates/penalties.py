"""An L2 term in one side's loss against a weight decay in the other's optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from portproof.checks.updates.rule_findings import Rules, rule_findings
from portproof.checks.updates.sides import Sides, some
from portproof.report.finding import Finding


@dataclass(frozen=True)
class _Penalty:
    finding: Finding
    decays: dict[str, float]  # what the port's decay must have over the reference's, by the port's weight


def judge_rules(sides: Sides, measured: list[Rules]) -> list[Finding]:
    """The rules' findings. A `loss-missing` finding that a decay answers, rightly or not, gives way to them."""
    penalties = [penalty for penalty in _penalties(sides) if _is_answered(penalty, measured)]
    findings: list[Finding] = []
    for rules in measured:
        members: dict[float, list[str]] = {}
        for name in rules.pair.weights:
            l2 = sum(penalty.decays.get(name, 0.0) for penalty in penalties)
            members.setdefault(float(f"{l2:.4g}"), []).append(name)
        for l2, names in members.items():
            findings += rule_findings(sides, replace(rules, pair=replace(rules.pair, weights=tuple(names))), l2)

    blamed = {name for finding in findings if finding.cause == "weight-decay" for name in finding.port}
    earlier = sides.comparison.findings
    for penalty in penalties:
        position = earlier.index(penalty.finding)
        earlier[position : position + 1] = [_note(sides, penalty)] if blamed.isdisjoint(penalty.decays) else []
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


def _is_answered(penalty: _Penalty, measured: list[Rules]) -> bool:
    """Whether the side that lacks the term decays any of its weights more than the other does."""
    return any(
        penalty.decays.get(name, 0.0) * (rules.port.l2 + rules.port.decay - rules.reference.l2 - rules.reference.decay)
        > 0
        for rules in measured
        if rules.port and rules.reference
        for name in rules.pair.weights
    )


def _note(sides: Sides, penalty: _Penalty) -> Finding:
    has = penalty.finding.evidence["l2"]["side"]
    names = list(penalty.decays)
    message = (
        f"The {has} has an L2 term on {some(names)} in its loss, and the {'port' if has != 'port' else 'reference'} "
        "has the equivalent weight decay in its optimizer. The totals differ by that term."
    )
    if any(sides.port.weights.get(name, {}).get("clip") for name in names):
        message += " Clipping acts on the term's gradient but not on the decay."
    note = sides.finding("reparametrised", names, message, "", "note", where=penalty.finding.where)
    return replace(note, check=penalty.finding.check, evidence=penalty.finding.evidence)
