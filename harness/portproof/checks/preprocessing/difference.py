"""One way in which the two `preprocess` functions differ."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from portproof.ir.place import Place
from portproof.report.finding import Severity
from portproof.source.edits import Edit


@dataclass(frozen=True)
class Floor:
    """How the reference keeps the argument of a logarithm from zero."""

    offset: float  # to add to the port's argument
    least: float


@dataclass(frozen=True)
class PipelineDifference:
    """A finding that does not know its lines yet."""

    cause: str
    message: str
    fix: str
    confirmed: bool = False
    port_does: str = ""
    reference_does: str = ""
    error: float | None = None
    error_after_fix: float | None = None
    severity: Severity = "error"
    statistics: tuple[str, ...] = ()  # the mean and the deviation for Normalize, as code
    endings: tuple[str, ...] = ()  # code that may put the port's result, $it, right
    places: tuple[Place, ...] = ()  # where it is known to be
    edits: tuple[Edit, ...] = ()  # that were seen to mend it
    floor: Floor | None = None


def listed(values: Iterable[float]) -> str:
    """One number if they are all alike, else the list."""
    texts = [f"{round(value, 6) + 0.0:.5g}" for value in values]
    if len(set(texts)) == 1:
        return texts[0]
    return f"[{', '.join(texts[:6])}{', ...' if len(texts) > 6 else ''}]"


def by(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))
