"""Update rules as arithmetic: one model that covers each optimizer's Keras, tf.train and PyTorch forms."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from portproof_shared.training_probes import NOTHING_AROUND, respond, rounded, stub

Family = Literal["SGD", "Adam", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam"]

# Keras raises its betas to a power in float32, which alone moves an update by up to 3e-4.
TOLERANCE = 1e-3
# Each setting under the names that the libraries give it. tf.train's RMSProp calls rho "decay".
_NAMES = {
    "momentum": ("beta_1", "beta1", "b1", "momentum"),
    "rho": ("beta_2", "beta2", "b2", "rho", "alpha", "decay"),
    "eps": ("epsilon", "eps"),
    "dampening": ("dampening",),
    "lr_decay": ("lr_decay",),
    "momentum_decay": ("momentum_decay",),
    "accumulator": ("initial_accumulator_value",),
}
# What each family has. An optimizer's own setting is tried, or else these. Where the moves can't tell two apart, the
# first, which is PyTorch's, stands.
_SWITCH = (False, True)
_FIELDS: dict[Family, dict[str, tuple[Any, ...]]] = {
    "SGD": {"momentum": (0.0, 0.9), "dampening": (0.0,), "nesterov": _SWITCH, "rate_in_velocity": _SWITCH},
    "Adam": {
        "momentum": (0.9,), "rho": (0.999,), "eps": (1e-8, 1e-7), "amsgrad": _SWITCH,
        "eps_at": ("torch", "uncorrected", "root"), "corrects_bias": (True, False),
    },
    "RMSprop": {
        "momentum": (0.0,), "rho": (0.9, 0.99), "eps": (1e-8, 1e-7), "centered": _SWITCH, "eps_at": ("torch", "root"),
        "rate_in_velocity": _SWITCH, "accumulator": (0.0, 1.0),
    },
    "Adagrad": {"eps": (0.0,), "accumulator": (0.0, 0.1), "lr_decay": (0.0,), "eps_at": ("torch", "root")},
    "Adadelta": {"rho": (0.95,), "eps": (1e-7,)},
    "Adamax": {"momentum": (0.9,), "rho": (0.999,), "eps": (1e-7,), "eps_at": ("torch", "sum")},
    "NAdam": {"momentum": (0.9,), "rho": (0.999,), "eps": (1e-7,), "momentum_decay": (0.004, 1.0)},
}  # fmt: skip


@dataclass(frozen=True)
class UpdateRule:
    """The last four fields are forms for which PyTorch has no setting, and default to its own."""

    family: Family
    gain: float = 1.0  # a factor on the learning rate
    momentum: float = 0.0  # or beta 1
    rho: float = 0.0  # how long squares are remembered: beta 2, alpha or rho
    eps: float = 0.0
    accumulator: float = 0.0  # where the squares start
    nesterov: bool = False
    dampening: float = 0.0
    amsgrad: bool = False
    centered: bool = False
    momentum_decay: float = 0.0
    lr_decay: float = 0.0
    l2: float = 0.0  # this multiple of the weight is added to the gradient
    decay: float = 0.0  # this multiple of rate x weight is taken off the weight
    eps_at: Literal["torch", "root", "uncorrected", "sum"] = "torch"
    rate_in_velocity: bool = False
    corrects_bias: bool = True
    skips_rows: bool = False  # where there is no gradient, nothing moves


class RuleState:
    """A rule at work on one tensor."""

    def __init__(self, rule: UpdateRule) -> None:
        self.rule = rule
        self.count = 0
        self.mean: Any = 0.0
        self.squares: Any = rule.accumulator
        self.velocity: Any = 0.0
        self.largest: Any = 0.0
        self.product = 1.0

    def update(self, weights: np.ndarray, gradient: np.ndarray, rate: float) -> np.ndarray:
        rule = self.rule
        self.count += 1
        if rule.l2:
            gradient = gradient + rule.l2 * weights
        move = getattr(self, "_" + rule.family.lower())(gradient, rate * rule.gain)
        move = np.where(gradient == 0, 0.0, move) if rule.skips_rows else move
        return weights - (move + rate * rule.decay * weights if rule.decay else move)

    def _sgd(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        rule = self.rule
        inside, outside = (rate, 1.0) if rule.rate_in_velocity else (1.0, rate)
        push = inside * gradient
        damped = rule.dampening if rule.momentum and self.count > 1 else 0.0
        self.velocity = rule.momentum * self.velocity + (1 - damped) * push
        return outside * (push + rule.momentum * self.velocity if rule.nesterov else self.velocity)

    def _remember(self, gradient: np.ndarray, mean: float) -> None:
        self.mean = mean * self.mean + (1 - mean) * gradient
        self.squares = self.rule.rho * self.squares + (1 - self.rule.rho) * gradient * gradient

    def _root(self, squares: np.ndarray, correction: float = 1.0) -> np.ndarray:
        eps = self.rule.eps
        if self.rule.eps_at == "root":
            return np.sqrt(squares / correction + eps)
        return np.sqrt(squares / correction) + (eps / correction**0.5 if self.rule.eps_at == "uncorrected" else eps)

    def _adam(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        rule = self.rule
        self._remember(gradient, rule.momentum)
        self.largest = np.maximum(self.largest, self.squares) if rule.amsgrad else self.squares
        first, second = (1 - each**self.count if rule.corrects_bias else 1 for each in (rule.momentum, rule.rho))
        return rate / first * self.mean / self._root(self.largest, second)

    def _nadam(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        rule = self.rule
        self._remember(gradient, rule.momentum)
        now, then = (rule.momentum * (1 - 0.5 * 0.96 ** (rule.momentum_decay * (self.count + i))) for i in (0, 1))
        self.product *= now
        ahead = then / (1 - self.product * then) * self.mean + (1 - now) / (1 - self.product) * gradient
        return rate * ahead / self._root(self.squares, 1 - rule.rho**self.count)

    def _adamax(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        rule = self.rule
        inside, outside = (0.0, rule.eps) if rule.eps_at == "sum" else (rule.eps, 0.0)
        self.mean = rule.momentum * self.mean + (1 - rule.momentum) * gradient
        self.largest = np.maximum(rule.rho * self.largest, np.abs(gradient) + inside)
        return rate / (1 - rule.momentum**self.count) * self.mean / (self.largest + outside)

    def _rmsprop(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        self._remember(gradient, self.rule.rho)
        squares = self.squares - self.mean * self.mean if self.rule.centered else self.squares
        return self._sgd(gradient / self._root(squares), rate)

    def _adagrad(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        self.squares = self.squares + gradient * gradient
        return rate / (1 + (self.count - 1) * self.rule.lr_decay) * gradient / self._root(self.squares)

    def _adadelta(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        rule = self.rule
        self._remember(gradient, 0.0)
        move = np.sqrt((self.velocity + rule.eps) / (self.squares + rule.eps)) * gradient
        self.velocity = rule.rho * self.velocity + (1 - rule.rho) * move * move
        return rate * move


def moves_of(rule: UpdateRule, rates: Sequence[float]) -> np.ndarray:
    """What the rule does to the stub."""
    with np.errstate(all="ignore"):
        return respond(RuleState(rule).update, rates, NOTHING_AROUND)


def normalised(a: np.ndarray, b: np.ndarray, precision: float = 1e-15) -> tuple[np.ndarray, np.ndarray]:
    """Two sets of moves, each element's in units of their own size, or of the weights' rounding if that is larger.

    The size is taken over a few steps at a time, since the small moves of a lull would be lost beside a burst's.
    """
    sizes = np.empty(a.shape)
    for period in np.s_[:8], np.s_[8:16], np.s_[16:]:
        sizes[period] = np.sqrt(np.maximum(*(np.mean(np.nan_to_num(each[period]) ** 2.0, axis=0) for each in (a, b))))
    sizes = np.maximum(sizes, precision * np.abs(stub()[0][: a.shape[1]]) / TOLERANCE + 1e-150)
    return a / sizes, b / sizes


def gaps(a: np.ndarray, b: np.ndarray, precision: float = 1e-15) -> np.ndarray:
    """The largest relative difference at each of the stub's elements."""
    return np.nan_to_num(np.abs(np.subtract(*normalised(a, b, precision))), nan=1.0).max(axis=0) / 2


def distance(a: UpdateRule, b: UpdateRule, rates: Sequence[float]) -> float:
    return 0.0 if a == b else float(gaps(moves_of(a, rates), moves_of(b, rates)).max())


@dataclass(frozen=True, eq=False)
class Response:
    """What a real optimizer did to the stub."""

    kind: str  # its class
    settings: Mapping[str, float]
    around: Mapping[str, float]
    rates: Sequence[float]
    moves: np.ndarray

    @property
    def precision(self) -> float:
        return 2 * float(np.finfo(self.moves.dtype).eps)

    def gap(self, moves: np.ndarray) -> float:
        return float(gaps(self.moves, moves, self.precision).max())

    @functools.cached_property
    def rule(self) -> UpdateRule | None:
        """The settings only suggest rules. One is accepted if it reproduces the moves."""
        for rule in self._suggestions():
            # The decay is tried only once the rest fits, on the weights that are zero.
            if gaps(self.moves[:24, :3], moves_of(rule, self.rates)[:24, :3]).max() < TOLERANCE:
                for (l2, decay), skips_rows in itertools.product(self._decays(rule), _SWITCH):
                    whole = replace(rule, l2=l2, decay=decay, skips_rows=skips_rows)
                    if self.gap(moves_of(whole, self.rates)) < TOLERANCE:
                        return whole
        return None

    def _suggestions(self) -> Iterator[UpdateRule]:
        stated = {
            field: (next(rounded(self.settings[name], 7) for name in names if name in self.settings),)
            for field, names in _NAMES.items()
            if any(name in self.settings for name in names)
        }
        for family in sorted(_FIELDS, key=lambda family: -len(family) * (family.lower() in self.kind.lower())):
            fields = {field: stated.get(field, usual) for field, usual in _FIELDS[family].items()}
            for values in itertools.product(*fields.values()):
                rule = UpdateRule(family, **dict(zip(fields, values, strict=True)))
                if max(rule.momentum, rule.rho) < 1:
                    yield rule

    def _decays(self, rule: UpdateRule) -> list[tuple[float, float]]:
        """A decay that no setting states shows in the first move of a weight whose gradient is all but zero."""
        coupled, decay = self.around["coupled"], self.around["decay"]
        rest = self.moves[0, 3, 0] - moves_of(rule, self.rates)[0, 3, 0]
        seen = rounded(-rest / self.rates[0] / stub()[0][3, 0], 4)
        own = rounded(self.settings.get("weight_decay", 0.0), 7)
        return [(coupled + own, decay), (coupled, decay + own), (0.0, seen), (seen, 0.0)]
