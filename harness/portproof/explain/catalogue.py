"""The causes, read from the TOML files beside this one."""

from __future__ import annotations

import difflib
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from portproof.errors import UserError
from portproof.report.finding import Severity

AREAS = ("structure", "forward", "losses", "learning", "set-up", "data", "state", "other")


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
    area: str
    summary: str
    check: str  # the check that usually finds it
    shows: str
    fix: str
    tensorflow: str = ""
    pytorch: str = ""
    severity: Severity = "error"
    examples: tuple[Example, ...] = ()


@cache
def causes() -> dict[str, Cause]:
    found: dict[str, Cause] = {}
    for area in AREAS:
        tables = tomllib.loads((Path(__file__).parent / "causes" / f"{area}.toml").read_text(encoding="utf-8"))
        found |= {name: _cause(name, area, table) for name, table in tables.items()}
    return found


def find(name: str) -> Cause:
    spelt = name.strip().lower().replace("_", "-").replace("reparametrized", "reparametrised")
    if spelt in causes():
        return causes()[spelt]
    close = [known for known in causes() if spelt in known] or difflib.get_close_matches(spelt, causes(), n=3)
    hint = f" Did you mean {' or '.join(close[:3])}?" if close else ""
    raise UserError(f"There is no cause {name!r}.{hint} `portproof explain` lists them all.")


def _cause(name: str, area: str, table: dict[str, Any]) -> Cause:
    examples = tuple(Example(**example) for example in table.pop("examples", ()))
    prose = {key: " ".join(value.split()) for key, value in table.items()}
    return Cause(name=name, area=area, examples=examples, **prose)  # type: ignore[arg-type]
