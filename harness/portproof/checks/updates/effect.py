"""Differences between two rules for which PyTorch has no setting. They count by what they do to the first updates."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from portproof.checks.updates.recipes import OptimizerRecipe
from portproof.checks.updates.rules import TOLERANCE, RuleState, UpdateRule, distance
from portproof.checks.updates.sides import GroupPair, Sides
from portproof.ir.place import Place
from portproof.ledger.ledger import Obligation
from portproof.report.finding import Finding
from portproof.source.edits import Define, Replace
from portproof_shared.experiments import FIRST_UPDATES
from portproof_shared.training_probes import GRADIENT_SIZES

MOST = 0.2  # of an update, by its norm over all weights together
_SMALL = "PyTorch has no setting for this. `portproof explain optimizer` shows how to match it."
_EPSILON = {
    "uncorrected": "adds epsilon before the bias correction",
    "root": "adds epsilon under the root",
    "sum": "adds epsilon to the running maximum",
    "torch": "adds epsilon where PyTorch does",
}
Difference = tuple[GroupPair, UpdateRule, UpdateRule]  # with the reference's rule, then the port's


def words(size: float | None) -> str:
    if size is None:
        return "Its effect is unknown, since the reference has no gradients to measure it on."
    share = f"{size:.0%}" if size >= 0.01 else "less than 1%"
    return f"At the weights as built, that changes one of the first {FIRST_UPDATES} updates by {share}."


class Effects:
    def __init__(self, sides: Sides, groups: Sequence[tuple[GroupPair, UpdateRule | None]]) -> None:
        self._sides, self._groups = sides, groups
        measured = sides.reference.measured
        self._gradients = [measured.samples(f"first/{at}") for at in range(measured.first)] if measured else []
        self._differences: list[Difference] = []
        self._lines: list[Place] = []

    def add(self, pair: GroupPair, wanted: UpdateRule, seen: UpdateRule, made_at: Sequence[Place]) -> None:
        if any(_forms(wanted, seen, pair.reference.response.rates)):
            self._differences.append((pair, wanted, seen))
            self._lines += made_at[:1]

    def findings(self, owed: Obligation) -> list[Finding]:
        if not self._differences:
            return []
        size = self.of(self._differences)
        pair, wanted, _ = self._differences[0]
        forms = [form for each, a, b in self._differences for form in _forms(a, b, each.reference.response.rates)]
        does, rates = ", and ".join(dict.fromkeys(forms)), pair.reference.response.rates
        recipe, is_error = OptimizerRecipe.exact(wanted, max(rates)), (size or 0.0) > MOST
        after = pair.reference.response.gap(
            recipe.response(rates, (pair.reference.response.rule or wanted).l2 - wanted.l2).moves
        )
        fix = recipe.text if after < TOLERANCE else "Write the reference's rule in an optimizer of your own."
        finding = self._sides.finding(
            "optimizer" if is_error else "framework",
            (name for each, _, _ in self._differences for name in each.weights),
            f"The reference's {wanted.family} {does}; the port's does not. {words(size)}",
            fix if is_error else _SMALL,
            "error" if is_error else "warning",
            where=self._lines, reference_does=does, error=size,
            error_after_fix=after if is_error and after < TOLERANCE else None,
        ).explaining(owed)  # fmt: skip
        for code in (f"{recipe.callee}($args)", recipe.call("$0")) * bool(is_error and recipe.definition):
            replaced = [Replace(at, code) for at in dict.fromkeys(self._lines)]
            finding = finding.proposing(Define(self._lines[0], recipe.definition), *replaced)
        return [finding]

    def _samples(self, pair: GroupPair) -> Iterator[tuple[float, list[np.ndarray]]]:
        """Each weight's first gradients, and how many elements each sampled one stands for."""
        sides = self._sides
        for other in dict.fromkeys(other for name in pair.weights for other in sides.pairs[name]):
            if self._gradients and all(other in each for each in self._gradients):
                series = [
                    np.nan_to_num(self._gradients[at % len(self._gradients)][other]) for at in range(FIRST_UPDATES)
                ]
                yield math.prod(sides.comparison.reference.weights[other].shape) / len(series[0]), series

    def of(self, differences: Sequence[Difference]) -> float | None:
        """At the highest rate, and at the real rates in units of such an update, so that a warm-up hides nothing."""
        if not self._gradients:
            return None
        changed = {pair: rules for pair, *rules in differences}
        sizes, gaps = np.zeros(FIRST_UPDATES), np.zeros((2, FIRST_UPDATES))
        for pair, rule in self._groups:
            schedule = pair.reference.schedule
            real = (list(schedule.rates[:FIRST_UPDATES]) * FIRST_UPDATES)[:FIRST_UPDATES]
            for count, series in self._samples(pair) if rule else ():
                for index, rates in enumerate(([max(schedule.rates)] * FIRST_UPDATES, real)):
                    wanted, seen = (_moves(each, series, rates) for each in changed.get(pair, [rule, rule]))
                    sizes += 0 if index else count * (wanted**2).sum(axis=1)
                    gaps[index] += count * ((seen - wanted) ** 2).sum(axis=1)
        return float(np.sqrt(gaps / np.maximum(sizes, 1e-300)).max())

    def by_size(self, pair: GroupPair, errors: np.ndarray) -> float | None:
        """For a rule that has no name, from its relative error at each size of gradient."""
        parts = [(count, np.abs(series[0][series[0] != 0])) for count, series in self._samples(pair)]
        squares = sum(
            count * (np.interp(np.log(each), np.log(GRADIENT_SIZES), errors) ** 2).sum() for count, each in parts
        )
        total = sum(count * each.size for count, each in parts)
        return math.sqrt(squares / total) if total else None


def _moves(rule: Any, gradients: Sequence[np.ndarray], rates: Sequence[float]) -> np.ndarray:
    stepper = RuleState(rule)
    with np.errstate(all="ignore"):
        return np.nan_to_num(
            [stepper.update(0 * each, each, rate) for each, rate in zip(gradients, rates, strict=True)]
        )


def _forms(wanted: UpdateRule, seen: UpdateRule, rates: Sequence[float]) -> Iterator[str]:
    """What the reference does, for each form in which the port's rule differs to any effect."""
    forms = {
        ("eps_at", "eps"): _EPSILON[wanted.eps_at],
        ("rate_in_velocity",): "keeps the rate inside the velocity"
        if wanted.rate_in_velocity
        else "applies the rate to the velocity",
        ("accumulator",): f"starts its mean square at {wanted.accumulator:g}",
        ("corrects_bias",): "corrects its bias" if wanted.corrects_bias else "has no bias correction",
        ("skips_rows",): "skips the rows that a sparse gradient lacks"
        if wanted.skips_rows
        else "moves rows that have no gradient",
    }
    for fields, does in forms.items():
        if (
            distance(wanted, replace(wanted, **{field: getattr(seen, field) for field in fields}), rates)
            > TOLERANCE / 10
        ):
            yield does
