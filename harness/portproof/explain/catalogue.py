"""The causes, read from the TOML files beside this one."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portproof.errors import UserError

if TYPE_CHECKING:
    from portproof.report.finding import Severity

AREAS = ("structure", "forward", "losses", "learning", "set-up", "data", "state", "scripts", "other")


@dataclass(frozen=True)
class Example:
    """Three snippets that each set `y`. The recipe gives the reference's `y`, and the mistake does not."""

    title: str
    reference: str
    mistake: str
    recipe: str
    given: dict[str, list[int]] = field(default_factory=dict)  # shapes, in the reference's layout
    tolerance: float = 1e-5


@dataclass(frozen=True)
class Cause:
    name: str
    summary: str
    check: str  # the check that usually finds it
    shows: str
    fix: str
    tensorflow: str = ""
    pytorch: str = ""
    severity: Severity = "error"
    examples: tuple[Example, ...] = ()


@cache
def in_area(area: str) -> dict[str, Cause]:
    tables = tomllib.loads((Path(__file__).parent / "causes" / f"{area}.toml").read_text(encoding="utf-8"))
    return {name: _cause(name, table) for name, table in tables.items()}


@cache
def causes() -> dict[str, Cause]:
    return {name: cause for area in AREAS for name, cause in in_area(area).items()}


def find(name: str) -> Cause:
    for area in AREAS:
        if cause := in_area(area).get(_spelt(name)):
            return cause
    raise UserError(no_such_cause(name))


def no_such_cause(name: str) -> str:
    import difflib

    spelt = _spelt(name)
    close = [known for known in causes() if spelt in known] or difflib.get_close_matches(spelt, causes(), n=3)
    hint = f" Did you mean {' or '.join(close[:3])}?" if close else ""
    return f"There is no cause {name!r}.{hint} `portproof explain` lists them all."


def _spelt(name: str) -> str:
    return name.strip().lower().replace("_", "-").replace("reparametrized", "reparametrised")


def _cause(name: str, table: dict[str, Any]) -> Cause:
    examples = tuple(Example(**example) for example in table.pop("examples", ()))
    prose = {key: " ".join(value.split()) for key, value in table.items()}
    return Cause(name=name, examples=examples, **prose)  # type: ignore[arg-type]
