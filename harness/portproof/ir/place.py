"""A line of source code."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """`file` is absolute until a report is assembled, then relative to the port's folder if inside it."""

    file: str
    line: int
    library: bool = False  # inside an installed package, so not the user's to edit
    source: str = ""  # the line's text; filled in when the report is assembled
