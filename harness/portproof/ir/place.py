"""A line of source code."""

from __future__ import annotations

from dataclasses import dataclass, field

Span = tuple[int, int, int, int]  # line and column of a start and of an end, as `ast` counts them


@dataclass(frozen=True)
class Place:
    """`file` is absolute until a report is assembled, then relative to the port's folder if inside it."""

    file: str
    line: int
    library: bool = False  # inside an installed package, so not the user's to edit
    source: str = ""  # the line's text; filled in when the report is assembled
    span: Span | None = field(default=None, compare=False)  # of the expression that was running
