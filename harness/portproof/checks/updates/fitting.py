"""Which rule an optimizer follows. Its settings only suggest rules; one is accepted if it reproduces the moves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from portproof.checks.updates.rules import TOLERANCE, Family, Rule, gaps, moves_of

# Each setting under the names that the libraries give it. tf.train's RMSProp calls rho "decay".
_NAMES = {
    "momentum": ("beta_1", "beta1", "b1", "momentum"),
    "rho": ("beta_2", "beta2", "b2", "rho", "alpha", "decay"),
    "eps": ("epsilon", "eps"),
    "accumulator": ("initial_accumulator_value",),
    "dampening": ("dampening",),
    "lr_decay": ("lr_decay",),
}
# The numbers that each family has, with the values from which a fit starts.
NUMBERS: dict[Family, dict[str, float]] = {
    "SGD": {"momentum": 0.0, "dampening": 0.0},
    "Adam": {"momentum": 0.9, "rho": 0.999, "eps": 1e-7},
    "RMSprop": {"momentum": 0.0, "rho": 0.9, "eps": 1e-7, "accumulator": 0.0},
    "Adagrad": {"eps": 0.0, "accumulator": 0.0, "lr_decay": 0.0},
    "Adadelta": {"rho": 0.95, "eps": 1e-7},
    "Adamax": {"momentum": 0.9, "rho": 0.999, "eps": 1e-7},
    "NAdam": {"momentum": 0.9, "rho": 0.999, "eps": 1e-7},
}
# Choices that are tried in turn. Where the moves can't tell two apart, the first, which is PyTorch's, stands.
_CHOICES: dict[Family, dict[str, tuple[Any, ...]]] = {
    "SGD": {"nesterov": (False, True), "rate_in_velocity": (False, True)},
    "Adam": {"amsgrad": (False, True), "eps_at": ("torch", "uncorrected", "root")},
    "RMSprop": {"centered": (False, True), "eps_at": ("torch", "root"), "rate_in_velocity": (False, True)},
    "Adagrad": {"eps_at": ("torch", "root")},
    "Adadelta": {},
    "Adamax": {"eps_at": ("torch", "sum")},
    "NAdam": {"momentum_decay": (0.004, 1.0)},
}
_SHARES = ("momentum", "rho")
_DECADES = tuple(10.0**power for power in range(-12, 1))
_FITS = 2  # of the families and choices that come closest on large gradients


@dataclass(frozen=True)
class Response:
    """What a real optimizer did to the stand-in."""

    kind: str  # its class
    settings: Mapping[str, Any]
    around: Mapping[str, float]
    rates: Sequence[float]
    moves: np.ndarray

    @property
    def precision(self) -> float:
        return 2 * float(np.finfo(self.moves.dtype).eps)

    @functools.cached_property
    def rule(self) -> Rule | None:
        """The rule that reproduces these moves, or None if no family does."""
        with np.errstate(all="ignore"):
            tried = itertools.chain(_suggestions(self), _fits(self))
            return next((rule for rule in tried if self.gap(moves_of(rule, self.rates)) < TOLERANCE), None)

    def gap(self, moves: np.ndarray) -> float:
        return float(gaps(self.moves, moves, self.precision).max())


def _suggestions(response: Response) -> Iterator[Rule]:
    settings, around = dict(response.settings), response.around
    settings.update(zip(("beta1", "beta2"), settings.get("betas", ()), strict=False))
    stated = {
        field: next(float(f"{settings[name]:.7g}") for name in names if name in settings)
        for field, names in _NAMES.items()
        if any(name in settings for name in names)
    }
    own = float(settings.get("weight_decay") or 0.0)
    decays = dict.fromkeys([(around["coupled"] + own, around["decay"]), (around["coupled"], around["decay"] + own)])
    kind = response.kind.lower()
    for family in sorted(NUMBERS, key=lambda family: -len(family) * (family.lower() in kind)):
        numbers: dict[str, Any] = {field: stated.get(field, usual) for field, usual in NUMBERS[family].items()}
        choices = dict(_CHOICES[family])
        if family == "RMSprop":
            choices["accumulator"] = (0.0, 1.0)
        if family == "NAdam" and "momentum_decay" in settings:
            choices["momentum_decay"] = (settings["momentum_decay"],)
        if max(numbers.get("momentum", 0), numbers.get("rho", 0)) >= 1:
            continue
        for (l2, decay), *chosen in itertools.product(decays, *choices.values()):
            rule = Rule(family, l2=l2, decay=decay, **(numbers | dict(zip(choices, chosen, strict=True))))
            yield _with_scaled_gradients(rule, around["scale"])


def _with_scaled_gradients(rule: Rule, scale: float) -> Rule:
    """The rule that does to a gradient what `rule` does to `scale` times that gradient."""
    if scale == 1:
        return rule
    if rule.family == "SGD":
        return replace(rule, gain=scale, l2=rule.l2 / scale)
    eps = rule.eps / abs(scale) ** (2 if rule.eps_at == "root" else 1)
    return replace(rule, gain=np.sign(scale), eps=eps, accumulator=rule.accumulator / scale**2, l2=rule.l2 / scale)


def _fits(response: Response) -> Iterator[Rule]:
    """For settings that suggest nothing. Each part of the stand-in gives the numbers that it alone depends on."""
    if not np.isfinite(response.moves).all():
        return
    large, weightless, decaying = np.s_[:3, -1:], np.s_[:3], np.s_[3:]
    starts = []
    for family, usual in NUMBERS.items():
        choices = {field: values for field, values in _CHOICES[family].items() if field != "eps_at"}
        for chosen in itertools.product(*choices.values()):
            given: dict[str, Any] = usual | dict(zip(choices, chosen, strict=True))
            fields = ["gain", *(field for field in usual if field in _SHARES)]
            starts.append(_polished(Rule(family, **given), fields, response, large))
    for start in sorted(starts, key=lambda rule: max(_misfit(rule, response, large), 1e-4))[:_FITS]:
        usual = NUMBERS[start.family]
        # Adagrad's epsilon under the root can't be told from its accumulator.
        grid = {
            "eps_at": _CHOICES[start.family].get("eps_at", ("torch",))[: 1 if start.family == "Adagrad" else None],
            "eps": _DECADES if "eps" in usual else (0.0,),
            "accumulator": {"Adagrad": (0.0, 1e-6, 1e-3, 0.1), "RMSprop": (0.0, 1.0)}.get(start.family, (0.0,)),
        }
        tried = (replace(start, **dict(zip(grid, row, strict=True))) for row in itertools.product(*grid.values()))
        rule = min(tried, key=lambda rule: _misfit(rule, response, weightless))
        fields = ["gain", *(field for field in usual if field in _SHARES or getattr(rule, field))]
        rule = _polished(rule, fields, response, weightless)
        yield from _rounded(rule)
        for kind in ("l2", "decay"):
            tried = (replace(rule, **{kind: amount}) for amount in _DECADES)  # type: ignore[arg-type]
            nearest = min(tried, key=lambda rule: _misfit(rule, response, decaying))
            yield from _rounded(_polished(nearest, [kind], response, decaying))


def _residuals(rule: Rule, response: Response, part: Any) -> np.ndarray:
    wanted, moves = (np.moveaxis(item, 0, -1)[part] for item in (response.moves, moves_of(rule, response.rates)))
    size = np.abs(wanted) + 0.1 * np.abs(wanted).mean(axis=-1, keepdims=True) + 1e-300
    return np.arcsinh(np.nan_to_num((moves - wanted) / size, nan=1e3)).ravel()


def _misfit(rule: Rule, response: Response, part: Any) -> float:
    return float(np.sqrt(np.mean(_residuals(rule, response, part) ** 2)))


def _polished(start: Rule, fields: list[str], response: Response, part: Any) -> Rule:
    """Shares are fitted as they are, and all else by its logarithm."""
    from scipy.optimize import least_squares

    is_share = np.array([field in _SHARES for field in fields])
    values = np.array([getattr(start, field) for field in fields])

    def rule_at(point: np.ndarray) -> Rule:
        return replace(start, **dict(zip(fields, np.where(is_share, point, np.exp(point)).tolist(), strict=True)))

    bounds = np.where(is_share, 0, -70), np.where(is_share, 0.99995, 20)
    first = np.where(is_share, np.clip(values, 0.05, 0.9999), np.log(values))
    fit = least_squares(lambda point: _residuals(rule_at(point), response, part), first, bounds=bounds, max_nfev=30)
    return rule_at(fit.x)


def _rounded(rule: Rule) -> Iterator[Rule]:
    """People type short numbers, so the shortest that fit are the likeliest."""
    for digits in (2, 3, 5):
        numbers: dict[str, Any] = {
            field: round(1 - float(f"{1 - value:.{digits}g}"), 9) if field in _SHARES else float(f"{value:.{digits}g}")
            for field, value in vars(rule).items()
            if isinstance(value, float)
        }
        yield replace(rule, **numbers)
