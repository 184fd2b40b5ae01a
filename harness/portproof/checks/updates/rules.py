"""Update rules as arithmetic: one model that covers each optimizer's Keras, tf.train and PyTorch forms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from portproof_shared.training_probes import respond, stand_in

Family = Literal["SGD", "Adam", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam"]

# Keras raises its betas to a power in float32, which alone moves an update by up to 3e-4.
TOLERANCE = 1e-3
NOTHING_AROUND = {"scale": 1.0, "coupled": 0.0, "decay": 0.0}


@dataclass(frozen=True)
class Rule:
    """The defaults of the two forms, `eps_at` and `rate_in_velocity`, are PyTorch's."""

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


class Stepper:
    """A rule at work on one tensor."""

    def __init__(self, rule: Rule) -> None:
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
        return rate / (1 - rule.momentum**self.count) * self.mean / self._root(self.largest, 1 - rule.rho**self.count)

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


def moves_of(rule: Rule, rates: Sequence[float]) -> np.ndarray:
    """What the rule does to the stand-in."""
    with np.errstate(all="ignore"):
        return respond(Stepper(rule).update, rates, NOTHING_AROUND)


def gaps(a: np.ndarray, b: np.ndarray, precision: float = 1e-15) -> np.ndarray:
    """The relative difference of two sets of moves at each of the stand-in's cells, less the weights' rounding.

    It is the worst of three periods, since the small moves of a lull would be lost beside those of a burst.
    """
    a, b = (moves.reshape(3, -1, *moves.shape[1:]) for moves in (a, b))
    rounding = precision * np.abs(stand_in()[0]) * a.shape[1] ** 0.5
    difference = np.maximum(np.linalg.norm(a - b, axis=1) - rounding, 0)
    size = np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    return np.nan_to_num(difference / np.maximum(size, 1e-300), nan=1.0).max(axis=0)


def distance(a: Rule, b: Rule, rates: Sequence[float]) -> float:
    return 0.0 if a == b else float(gaps(moves_of(a, rates), moves_of(b, rates)).max())
