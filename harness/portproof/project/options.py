"""How one run was asked for, on the command line or in Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from portproof.errors import UserError
from portproof.project.spelling import suggest
from portproof.report.finding import ANY_CHECK, CHECKS


@dataclass(frozen=True)
class Options:
    checks: tuple[str, ...] = CHECKS
    all_checks: tuple[str, ...] = CHECKS  # that a pair of this kind can have
    export: str = ""  # "averages" or "optimizer", if `export` wants more than the weights
    left_out: str = "Not among the checks asked for with --checks."  # why the other checks are skipped
    seed: int = 0
    strict: bool = False
    partial: bool = False
    cache: bool = True
    trace: Path | None = None
    reference_python: str | None = None
    device: str = "cpu"
    timeout: float = 1800.0  # seconds that the reference's worker may take
    trust_model_code: bool = False  # allow loading that runs code stored in a model file
    unprotected: bool = False  # training scripts run outside the sandbox, and may change the user's files
    pictures: bool = False  # keep the histograms and maps that only HTML and TensorBoard show
    progress: Callable[[str], None] = lambda stage: None


def chosen_checks(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """The checks that --checks names, in the order in which they run. None is all of them."""
    if names is None:
        return CHECKS
    try:
        chosen = set(map(check_name, names.replace(",", " ").split() if isinstance(names, str) else names))
    except ValueError as error:
        raise UserError(f"--checks: {error}") from error
    if not chosen:
        raise UserError(f"--checks names no check. The choices are: {', '.join(CHECKS)}.")
    return tuple(check for check in ANY_CHECK if check in chosen)


def check_name(text: object) -> str:
    name = str(text).strip().lower()
    if name not in ANY_CHECK:
        raise ValueError(f"there is no check named {text!r}.{suggest(name, ANY_CHECK)}")
    return name
