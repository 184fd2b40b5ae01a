"""The optimizers' rules against each other: `optimizer`, `weight-decay`, and what only `framework` explains."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from portproof.checks.updates.fitting import Response
from portproof.checks.updates.lines import one_of, setting_lines
from portproof.checks.updates.rules import TOLERANCE, Rule, distance, gaps, moves_of
from portproof.checks.updates.sides import GroupPair, Sides, number
from portproof.checks.updates.stock import Constructor, argument, in_pytorch_form, spelled
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof_shared.training_probes import GRADIENT_SIZES

_SETTINGS = (
    "gain", "momentum", "rho", "eps", "accumulator", "nesterov", "dampening", "amsgrad", "centered",
    "momentum_decay", "lr_decay",
)  # fmt: skip
# A decay written in the step is read from float32 weights, where it is a few units in the last place.
_DECAY_TOLERANCE = 2e-2
_SMALL_GRADIENT = 1e-3  # below this, where epsilon goes can matter


@dataclass(frozen=True)
class Rules:
    """One pair of groups, measured at the same rates. A rule is None where no known family fits."""

    pair: GroupPair
    factor: float  # the port's rates over the reference's
    response: Response  # the port's

    @classmethod
    def measure(cls, pair: GroupPair, factor: float) -> Rules:
        return cls(pair, factor, pair.port.response([rate * factor for rate in pair.reference.response.rates]))

    @property
    def reference(self) -> Rule | None:
        return self.pair.reference.response.rule

    @property
    def port(self) -> Rule | None:
        return self.response.rule

    @property
    def agree(self) -> bool:
        return bool(_gaps(self).max() < TOLERANCE)

    @property
    def rates(self) -> Sequence[float]:
        return self.pair.reference.response.rates


def rule_findings(sides: Sides, rules: Rules, l2: float, in_step: float) -> Iterator[Finding]:
    """`l2` is the decay that the port needs beyond the reference's, for an L2 term that only one side has.

    `in_step` is the decay that it gets from an L2 term in its step().
    """
    if math.isclose(l2, in_step, rel_tol=_DECAY_TOLERANCE):
        l2 = in_step = 0.0
    if not (l2 or in_step) and rules.agree:
        return
    if rules.reference is None or rules.port is None:
        yield _unknown(sides, rules)
        return
    wanted = replace(rules.reference, l2=rules.reference.l2 + l2)
    seen = replace(rules.port, gain=rules.port.gain * rules.factor, decay=rules.port.decay * rules.factor)
    seen = replace(seen, l2=seen.l2 + in_step)
    if seen.family != wanted.family:
        does = (f"follows {seen.family}'s rule", f"follows {wanted.family}'s rule")
        message = f"The port's optimizer is {seen.family}; the reference's is {wanted.family}."
        yield _finding(sides, rules, "optimizer", wanted, seen, message, does, [], [])
        return

    wrong = _wrong_settings(wanted, seen, rules.rates)
    if "gain" in wrong:  # a decoupled decay follows the rate, and is not wrong for that
        seen = replace(seen, decay=rules.port.decay)
    if wrong:
        yield _settings_finding(sides, rules, wanted, seen, wrong)
    if distance(wanted, replace(wanted, l2=seen.l2, decay=seen.decay), rules.rates) > _DECAY_TOLERANCE:
        yield _decay_finding(sides, rules, wanted, seen, bool(in_step))
    stock = in_pytorch_form(wanted)
    yield from _framework(sides, rules, wanted, replace(seen, **{field: getattr(stock, field) for field in wrong}))


def _gaps(rules: Rules) -> np.ndarray:
    reference = rules.pair.reference.response
    return gaps(reference.moves, rules.response.moves, max(reference.precision, rules.response.precision))


def _wrong_settings(wanted: Rule, seen: Rule, rates: Sequence[float]) -> list[str]:
    """Each is tried alone, so one that changes nothing is not named."""
    wanted, seen = (replace(rule, l2=0.0, decay=0.0) for rule in (wanted, seen))
    stock = in_pytorch_form(wanted)
    if min(distance(wanted, seen, rates), distance(stock, seen, rates)) < TOLERANCE:
        return []
    wrong = [
        field
        for field in _SETTINGS
        if distance(wanted, replace(wanted, **{field: getattr(seen, field)}), rates) > 2 * TOLERANCE
        and getattr(seen, field) != getattr(stock, field)
    ]
    if "eps" in wrong and seen.eps_at != wanted.eps_at:
        low, high = _fair_epsilons(wanted)
        if 0.99 * low <= seen.eps <= 1.01 * high:
            wrong.remove("eps")
    if "eps" not in wrong and seen.eps_at == wanted.eps_at == "root" and not np.isclose(seen.eps, wanted.eps, 0.01, 0):
        wrong += ["eps"] * (distance(wanted, replace(wanted, eps=seen.eps), rates) > 2 * TOLERANCE)
    return wrong


def _fair_epsilons(rule: Rule) -> tuple[float, float]:
    """No epsilon in PyTorch's place matches at every step and size; any that matches at some is fair."""
    if rule.eps_at == "uncorrected":
        return rule.eps, rule.eps / (1 - rule.rho) ** 0.5
    if rule.eps_at == "root":
        # Against the root of a tiny epsilon, all tiny ones are alike.
        return (0.0 if rule.eps <= 1e-6 else 0.5 * min(rule.eps, rule.eps**0.5)), 2 * max(rule.eps, rule.eps**0.5)
    return rule.eps, rule.eps


def _settings_finding(sides: Sides, rules: Rules, wanted: Rule, seen: Rule, wrong: list[str]) -> Finding:
    stock, rate = in_pytorch_form(wanted), rules.rates[0]
    has, needs = (dict(argument(rule, field, rate) for field in wrong) for rule in (seen, stock))
    port, reference = (", ".join(spelled(*item) for item in side.items()) for side in (has, needs))
    message = f"The port's {seen.family} has {port} where the reference needs {reference}."
    numbers = [getattr(seen, field) * (rate if field == "gain" else 1) for field in wrong]
    return _finding(sides, rules, "optimizer", wanted, seen, message, (port, reference), list(has), numbers)


def _decay_finding(sides: Sides, rules: Rules, wanted: Rule, seen: Rule, is_in_step: bool) -> Finding:
    port, reference = _decay_words(seen), _decay_words(wanted)
    message = (
        f"For {some_of(rules.pair.weights)} the port has {port}; it needs {reference} to learn as the reference does."
    )
    amounts = [amount for amount in (seen.l2, seen.decay) if not one_of([wanted.l2, wanted.decay])(amount)]
    finding = _finding(
        sides, rules, "weight-decay", wanted, seen, message, (port, reference), ["weight_decay"], amounts
    )
    if not (wanted.l2 or wanted.decay):
        finding = replace(finding, fix='Give these parameters a group with "weight_decay": 0.0.')
    if is_in_step:
        fix = "Take the L2 term out of step()." + f" {finding.fix}" * bool(wanted.l2 or wanted.decay)
        finding = replace(finding, fix=fix, where=(*sides.backward_lines(), *finding.where))
    written = [place for name in rules.pair.weights for place in sides.port.writes.weights.get(name, ())]
    by_hand = written * bool(rules.pair.port.around["decay"])
    by_hand += sides.port.writes.gradients * bool(rules.pair.port.around["coupled"])
    return replace(finding, where=tuple(dict.fromkeys((*by_hand, *finding.where))))


def _decay_words(rule: Rule) -> str:
    kinds = [f"a decay of {number(rule.l2)} added to the gradient"] * bool(rule.l2)
    kinds += [f"a decoupled decay of {number(rule.decay)}"] * bool(rule.decay)
    return " and ".join(kinds) or "no weight decay"


def _finding(
    sides: Sides,
    rules: Rules,
    cause: str,
    wanted: Rule,
    seen: Rule,
    message: str,
    does: tuple[str, str],
    words: list[str],
    numbers: list[float],
) -> Finding:
    constructor = Constructor.closest(wanted, rules.rates[0])
    after = constructor.error(rules.rates)
    return sides.finding(
        cause,
        rules.pair.weights,
        message,
        f"Use {constructor.text}.",
        confirmed=after < TOLERANCE,
        where=setting_lines(sides.optimizer_lines(rules.pair.port), words, one_of(numbers)),
        port_does=does[0],
        reference_does=does[1],
        error=distance(constructor.rule, seen, rules.rates),
        error_after_fix=after,
    )


def _unknown(sides: Sides, rules: Rules) -> Finding:
    """Where a rule has no name, the pattern of the difference still tells something."""
    errors, reference = _gaps(rules), rules.pair.reference.response
    names = f"The port's {rules.response.kind} and the reference's {reference.kind}"
    fields: dict[str, Any] = {"where": sides.optimizer_lines(rules.pair.port), "error": float(errors.max())}
    fix = f"Give the port the update rule and the settings of the reference's {reference.kind}."
    if rules.reference is not None:
        constructor = Constructor.closest(rules.reference, rules.rates[0])
        fix, fields["error_after_fix"] = f"Use {constructor.text}.", constructor.error(rules.rates)
    if errors[:3].max() < TOLERANCE:
        message = f"{names} agree on weights that are zero, and not on others: their decays differ."
        return sides.finding("weight-decay", rules.pair.weights, message, fix, **fields)
    if errors[:, GRADIENT_SIZES > 100 * _SMALL_GRADIENT].max() < TOLERANCE:
        message = f"{names} differ only in how they treat small gradients. {_effect(errors)}"
        return sides.finding("framework", rules.pair.weights, message, fix, "warning", **fields)
    message = f"{names} move the same weights differently on the same gradients, by up to {errors.max():.0%}."
    return sides.finding("optimizer", rules.pair.weights, message, fix, **fields)


def _framework(sides: Sides, rules: Rules, wanted: Rule, seen: Rule) -> Iterator[Finding]:
    wanted = replace(wanted, l2=0.0, decay=0.0)
    if distance(wanted, replace(seen, l2=0.0, decay=0.0), rules.rates) < TOLERANCE:
        return
    places = {
        "uncorrected": "adds epsilon before the bias correction",
        "root": "adds epsilon under the root",
        "sum": "adds epsilon to the running maximum",
        "torch": "adds epsilon where PyTorch does",
    }
    velocity = "keeps the rate inside the velocity" if wanted.rate_in_velocity else "applies the rate to the velocity"
    differences: list[tuple[dict[str, Any], str]] = [
        ({"eps_at": seen.eps_at, "eps": seen.eps}, places[wanted.eps_at]),
        ({"rate_in_velocity": seen.rate_in_velocity}, velocity),
        ({"accumulator": seen.accumulator}, f"starts its mean square at {wanted.accumulator:g}"),
    ]
    for changes, does in differences:
        errors = gaps(moves_of(wanted, rules.rates), moves_of(replace(wanted, **changes), rules.rates))
        if errors.max() < TOLERANCE:
            continue
        effect, error = _effect(errors), float(errors.max())
        fix = "PyTorch has no setting for this. Where it matters, write the rule in an optimizer of your own."
        if "eps" in changes:
            # The largest error is that of gradients too small to train anything, and would mislead.
            effect, error = _effect(errors, wanted.eps_at == "uncorrected"), 0.0
            fix = "Usually nothing. PyTorch has no setting for this, and training seldom feels it."
        if "rate_in_velocity" in changes:
            effect = (
                f"They agree while the rate is steady; across a fourfold drop, updates differ by {errors.max():.0%}."
            )
        yield sides.finding(
            "framework",
            rules.pair.weights,
            f"The reference's {wanted.family} {does}; the port's does not. {effect}",
            fix,
            "warning",
            where=sides.optimizer_lines(rules.pair.port),
            reference_does=does,
            error=error or None,
        )


def _effect(errors: np.ndarray, fades: bool = False) -> str:
    # Only the first row's gradients are steady, and so really of these sizes.
    affected = GRADIENT_SIZES[(errors[0] if errors[0].max() > 0.01 else errors[:3].max(axis=0)) > 0.01]
    if not affected.size:
        return "Updates differ by less than 1%."
    if affected.max() > _SMALL_GRADIENT:
        return f"Updates differ by 1% to {errors.max():.0%} where gradients are {number(affected.max())} or smaller."
    when = ", and mostly in the first steps" * fades
    return f"Only small gradients feel it{when}: from {number(10 * affected.max())} up, updates agree to 1%."
