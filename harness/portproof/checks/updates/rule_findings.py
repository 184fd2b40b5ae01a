"""The optimizers' rules against each other: `optimizer`, `weight-decay`, and what only `framework` explains."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from portproof.checks.updates import effect, gradient
from portproof.checks.updates.gradient import Excess
from portproof.checks.updates.lines import group_places, one_of, setting_lines, wrong_numbers
from portproof.checks.updates.recipes import OptimizerRecipe, argument, in_pytorch_form
from portproof.checks.updates.rules import TOLERANCE, Response, UpdateRule, distance, gaps, normalised
from portproof.checks.updates.sides import GroupPair, Sides, folded, number
from portproof.ledger.ledger import Obligation
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof.source.edits import Define, Replace, SetArgument
from portproof_shared.training_probes import GRADIENT_SIZES, rounded

SUBJECT = "update rules"
_SETTINGS = (
    "gain", "momentum", "rho", "eps", "accumulator", "nesterov", "dampening", "amsgrad", "centered",
    "momentum_decay", "lr_decay",
)  # fmt: skip
# A decay written in the step is read from float32 weights, where it is a few units in the last place.
_DECAY_TOLERANCE = 2e-2


@dataclass(frozen=True)
class RulePair:
    """One pair of groups, measured at the same rates."""

    pair: GroupPair
    factor: float  # the port's rates over the reference's
    own: Response  # the port's, without the L2 terms
    in_losses: float = 0.0  # the multiple of each weight that L2 terms add to the port's gradient over the reference's
    in_step: float = 0.0

    @property
    def reference(self) -> Response:
        return self.pair.reference.response

    @property
    def excess(self) -> float:
        """How much more the port's optimizer decays than the reference's."""
        ours, theirs = self.own.rule, self.reference.rule
        return ours.l2 + ours.decay - theirs.l2 - theirs.decay if ours and theirs else 0.0

    def response(self, scale: float = 1.0) -> Response:
        added = self.in_losses + self.in_step
        added = -self.excess if abs(added + self.excess) < _DECAY_TOLERANCE * abs(added) else added
        if not added and scale == 1:
            return self.own
        return self.pair.port.response(self.own.rates, scale=scale, coupled=self.own.around["coupled"] + added)

    def settle(self, owed: Obligation, response: Response) -> bool:
        ours, theirs = normalised(
            response.moves, self.reference.moves, max(response.precision, self.reference.precision)
        )
        weightless = owed.compare(ours[:, :3], theirs[:, :3], TOLERANCE / 2)
        return owed.compare(ours[:, 3], theirs[:, 3], _DECAY_TOLERANCE / 4, scale=1e-3) and weightless


def check(sides: Sides, factors: Mapping[str, float], excess: Excess) -> list[Finding]:
    owed, measured = sides.owe(SUBJECT), []
    for pair in sides.group_pairs():
        factor = factors[pair.weights[0]]
        with sides.port.running():
            measured.append(
                RulePair(pair, factor, pair.port.response([r * factor for r in pair.reference.response.rates]))
            )
    # An L2 term counts here if the side that lacks it has some decay, or a term in its step, for one of its weights.
    more = {name: rules.excess + excess.in_step.get(name, 0.0) for rules in measured for name in rules.pair.weights}
    terms = [
        each for each in gradient.penalties(sides) if any(l2 * more.get(name, 0) < 0 for name, l2 in each[1].items())
    ]
    owed.stands_for(key for finding, _ in terms for key in finding.explains)
    parts = []
    for rules in measured:
        members: dict[tuple[float, ...], list[str]] = {}
        for name in rules.pair.weights:
            in_losses = rounded(sum(added.get(name, 0.0) for _, added in terms), 4)
            members.setdefault((in_losses, excess.in_step.get(name, 0.0), excess.factors.get(name, 1.0)), []).append(
                name
            )
        for (in_losses, in_step, scale), names in members.items():
            parts.append(
                (
                    replace(
                        rules, pair=replace(rules.pair, weights=tuple(names)), in_losses=in_losses, in_step=in_step
                    ),
                    scale,
                )
            )

    # A factor on the gradient may be made up for by the rate, unless the gradient is also clipped.
    is_clipped = any(sides.treated.weights.get(name, {}).get("clip") for name in excess.factors)
    excess.is_made_up_for = bool(excess.factors) and not is_clipped and all(
        rules.settle(Obligation("", ""), rules.response(scale)) for rules, scale in parts if scale != 1
    )  # fmt: skip
    differing = [
        rules for rules, scale in parts if not rules.settle(owed, rules.response(scale if excess.is_made_up_for else 1))
    ]
    effects = effect.Effects(sides, [(rules.pair, rules.reference.rule) for rules, _ in parts])
    found = [each.explaining(owed) for rules in differing for each in _differences(sides, rules, effects)]
    blamed = {name for each in found if each.cause == "weight-decay" for name in each.port}
    notes = [_note(sides, finding, list(added)) for finding, added in terms if blamed.isdisjoint(added)]
    # Groups that are wrong through one line share a finding.
    return folded(((each.cause, each.where[:1]), each) for each in found) + effects.findings(owed) + notes


def _note(sides: Sides, penalty: Finding, names: list[str]) -> Finding:
    has, lacks = sorted(("port", "reference"), key=lambda side: side != penalty.evidence["l2"]["side"])
    message = (
        f"The {has} has an L2 term on {some_of(names)} in its losses, and the {lacks} has the equivalent in its "
        "optimizer or in step(). The totals differ by that term."
    )
    if any(sides.treated.weights.get(name, {}).get("clip") for name in names):
        message += " Clipping acts on a term's gradient, but not on a decay."
    return sides.finding("reparametrised", names, message, "", "note", where=penalty.where)


def _differences(sides: Sides, rules: RulePair, effects: effect.Effects) -> Iterator[Finding]:
    ours, theirs, rates = rules.own.rule, rules.reference.rule, rules.reference.rates
    if ours is None or theirs is None:
        yield from _unknown(sides, rules, effects)
        return
    wanted = replace(theirs, l2=theirs.l2 - rules.in_losses - min(rules.in_step, 0.0))
    seen = replace(ours, gain=rules.factor, decay=ours.decay * rules.factor, l2=ours.l2 + max(rules.in_step, 0.0))
    if seen.family != wanted.family:
        message = f"The port's optimizer is {seen.family}; the reference's is {wanted.family}."
        does = (f"follows {seen.family}'s rule", f"follows {wanted.family}'s rule")
        yield _with_recipe(sides, rules, _finding(sides, rules, "optimizer", message, does, [], []), wanted, effects)
        return
    wrong, stock = _wrong_settings(wanted, seen, rates), in_pytorch_form(wanted)
    if "gain" in wrong:  # a decoupled decay follows the rate, and is not wrong for that
        seen = replace(seen, decay=ours.decay)
    if wrong:
        has, needs = (dict(argument(rule, field, max(rates)) for field in wrong) for rule in (seen, stock))
        port, reference = (", ".join(f"{name}={code}" for name, code in side.items()) for side in (has, needs))
        message = f"The port's {seen.family} has {port} where the reference needs {reference}."
        numbers = [getattr(seen, field) * (max(rates) if field == "gain" else 1) for field in wrong]
        finding = _finding(sides, rules, "optimizer", message, (port, reference), list(has), numbers)
        right = [getattr(stock, field) * (max(rates) if field == "gain" else 1) for field in wrong]
        finding = _with_settings(sides, rules, finding, needs, dict(zip(numbers, right, strict=True)))
        yield _with_recipe(sides, rules, finding, wanted, effects)
    if distance(wanted, replace(wanted, l2=seen.l2, decay=seen.decay), rates) > _DECAY_TOLERANCE / 2:
        yield _decay_finding(sides, rules, wanted, seen, effects)
    if not wrong:
        effects.add(rules.pair, wanted, replace(seen, gain=1.0), sides.optimizer_lines(rules.pair.port.stub.optimizer))


def _wrong_settings(wanted: UpdateRule, seen: UpdateRule, rates: Sequence[float]) -> list[str]:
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


def _fair_epsilons(rule: UpdateRule) -> tuple[float, float]:
    """No epsilon in PyTorch's place matches at every step and size; any that matches at some is fair."""
    if rule.eps_at == "uncorrected":
        return rule.eps, rule.eps / (1 - rule.rho) ** 0.5
    if rule.eps_at == "root":
        # Against the root of a tiny epsilon, all tiny ones are alike.
        return (0.0 if rule.eps <= 1e-6 else 0.5 * min(rule.eps, rule.eps**0.5)), 2 * max(rule.eps, rule.eps**0.5)
    return rule.eps, rule.eps


def _decay_finding(
    sides: Sides, rules: RulePair, wanted: UpdateRule, seen: UpdateRule, effects: effect.Effects
) -> Finding:
    does, names = (_decay_words(seen), _decay_words(wanted)), rules.pair.weights
    message = f"For {some_of(names)} the port has {does[0]}; it needs {does[1]} to learn as the reference does."
    amounts = [amount for amount in (seen.l2, seen.decay) if not one_of([wanted.l2, wanted.decay])(amount)]
    words = ["weight_decay", *(key for key, value in rules.own.settings.items() if one_of(amounts)(value))]
    finding = _finding(sides, rules, "weight-decay", message, does, words, amounts)
    recipe, amount = OptimizerRecipe.stock(wanted, max(rules.reference.rates)), wanted.l2 + wanted.decay
    made = sides.optimizer_lines(rules.pair.port.stub.optimizer)[0]
    if amount and recipe.callee.endswith(("Adam", "AdamW")) and bool(seen.l2) != bool(wanted.l2):
        finding = finding.proposing(Replace(made, f"{recipe.callee}($args)"))
    finding = _with_settings(sides, rules, finding, {"weight_decay": number(amount)}, dict.fromkeys(amounts, amount))
    for group in group_places(made)[::-1]:
        finding = finding.proposing(SetArgument(group, words[-1], number(amount)))
    if amount:
        finding = _with_recipe(sides, rules, finding, wanted, effects)
    else:
        finding = replace(finding, fix=f'Give these parameters a group with "{words[-1]}": 0.0.')
    if rules.in_step > 0:
        fix = "Take the L2 term out of step()." + f" {finding.fix}" * bool(amount)
        finding = replace(finding, fix=fix, where=(*sides.backward_lines(), *finding.where))
    written = [place for name in names for place in sides.watch.weights.get(name, ())]
    by_hand = written * bool(rules.own.around["decay"]) + sides.watch.gradients * bool(rules.own.around["coupled"])
    return replace(finding, where=tuple(dict.fromkeys((*by_hand, *finding.where))))


def _decay_words(rule: UpdateRule) -> str:
    kinds = [f"a decay of {number(rule.l2)} added to the gradient"] * bool(rule.l2)
    kinds += [f"a decoupled decay of {number(rule.decay)}"] * bool(rule.decay)
    return " and ".join(kinds) or "no weight decay"


def _finding(
    sides: Sides,
    rules: RulePair,
    cause: str,
    message: str,
    does: tuple[str, str],
    words: list[str],
    numbers: list[float],
) -> Finding:
    made = sides.optimizer_lines(rules.pair.port.stub.optimizer)
    where = setting_lines(made, [*words, *["params"] * (cause == "weight-decay")], one_of(numbers))
    error = rules.reference.gap(rules.response().moves)
    fields = {"port_does": does[0], "reference_does": does[1], "where": where, "error": error}
    return sides.finding(cause, rules.pair.weights, message, "", **fields)  # type: ignore[arg-type]


def _with_settings(
    sides: Sides, rules: RulePair, finding: Finding, needs: dict[str, str], numbers: dict[float, float]
) -> Finding:
    """Proposes the right number where the wrong one is written, and else the argument."""
    optimizer = rules.pair.port.stub.optimizer
    made = sides.optimizer_lines(optimizer)
    places = {right: wrong_numbers(made, one_of([wrong])) for wrong, right in numbers.items()}
    if all(len(found) == 1 for found in places.values()):
        finding = finding.proposing(*(Replace(found[0], number(right)) for right, found in places.items()))
    order = list(inspect.signature(type(optimizer)).parameters)
    edits = [
        SetArgument(made[0], name, code, order.index(name) if name in order else None) for name, code in needs.items()
    ]
    return finding.proposing(*edits)


def _with_recipe(
    sides: Sides, rules: RulePair, finding: Finding, wanted: UpdateRule, effects: effect.Effects
) -> Finding:
    """The stock optimizer, unless it would be too far from the reference's. The figure is that of the printed text."""
    rates, made = rules.reference.rates, sides.optimizer_lines(rules.pair.port.stub.optimizer)[0]
    is_far = (effects.of([(rules.pair, wanted, in_pytorch_form(wanted))]) or 0.0) > effect.MOST
    recipe = (OptimizerRecipe.exact if is_far else OptimizerRecipe.stock)(wanted, max(rates))
    after = rules.reference.gap(recipe.response(rates, rules.reference.rule.l2 - wanted.l2).moves)  # type: ignore[union-attr]
    finding = replace(finding, fix=recipe.text, error_after_fix=after if after < TOLERANCE else None)
    return finding.proposing(
        *[Define(made, recipe.definition)] * bool(recipe.definition), Replace(made, recipe.call("$0"))
    )


def _unknown(sides: Sides, rules: RulePair, effects: effect.Effects) -> Iterator[Finding]:
    """Where a rule has no name, the pattern of the difference still tells something."""
    response, reference = rules.response(), rules.reference
    errors = gaps(reference.moves, response.moves, max(reference.precision, response.precision))
    names, cause = f"The port's {response.kind} and the reference's {reference.kind}", "optimizer"
    message = f"{names} move the same weights differently on the same gradients."
    if rules.pair.port.renewed:
        message += " The port makes a new optimizer in every step, which forgets the last one's state."
    if errors[:3].max() < TOLERANCE:
        cause, message = (
            "weight-decay",
            f"{names} agree on weights that are zero, and not on others: their decays differ.",
        )
    elif errors[:, GRADIENT_SIZES >= 1].max() < 10 * TOLERANCE:
        size = effects.by_size(rules.pair, 2 * errors[:3].max(axis=0))
        message = f"{names} differ in how they treat small gradients. {effect.words(size)}"
        cause = "framework" if size is not None and size <= effect.MOST else cause
    finding = _finding(sides, rules, cause, message, ("", ""), [], [])
    fix = f"Give the port the update rule and the settings of the reference's {reference.kind}."
    finding = replace(finding, fix=fix, severity="warning" if cause == "framework" else "error")
    yield _with_recipe(sides, rules, finding, reference.rule, effects) if reference.rule else finding
