"""Laying out text for a terminal, a pipe or a string. Rich sees only Text objects, so nothing is read as markup."""

from __future__ import annotations

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from portproof.report.text import as_text

PLAIN_WIDTH = 80
_NARROWEST, _WIDEST = 40, 140
_GLUE = "\0"  # stands for a space at which no line may break; as_text leaves none


class Verbatim(Text):
    """Text that is never wrapped: a path to click, a command to paste."""


def text(content: str, style: str = "") -> Text:
    return Text(as_text(content), style, overflow="fold")


def hanging(label: Text, content: str, width: int, style: str = "", indent: int | None = None) -> Iterator[Text]:
    """Prose after a label. Code stays whole, to be pasted: what is in backticks, and every line after the first."""
    first, *rest = as_text(content).split("\n")
    margin = " " * (len(label) if indent is None else indent)
    glued = re.sub(r"`[^`]+`", lambda code: code[0].replace(" ", _GLUE), first)
    indents = {"initial_indent": " " * len(label), "subsequent_indent": margin}
    lines = textwrap.wrap(glued, width, **indents, break_long_words=False, break_on_hyphens=False) or [""]  # type: ignore[arg-type]
    yield Verbatim().append(label).append(lines[0][len(label) :].replace(_GLUE, " "), style)
    for line in (*lines[1:], *(margin + line for line in rest)):
        yield Verbatim().append(line.replace(_GLUE, " "), style)


def columns(rows: Iterable[Sequence[Text]], indent: int = 3, right: Collection[int] = ()) -> RenderableType:
    """Aligned columns with no borders. Long elements wrap; nothing is cut off."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        for index in range(len(grid.columns), len(row)):
            grid.add_column(overflow="fold", justify="right" if index in right else "left")
        grid.add_row(*row)
    return Padding(grid, (0, 0, 0, indent), expand=False)


def terminal_width() -> int:
    return max(_NARROWEST, min(shutil.get_terminal_size((PLAIN_WIDTH, 24)).columns, _WIDEST))


def lay_out(blocks: Iterable[RenderableType], width: int, colour: bool = False) -> str:
    console = Console(width=width, height=24, color_system=None, force_jupyter=False)
    lines = []
    for block in blocks:
        unwrapped = console.options.update(width=len(block) * 2 + 1) if isinstance(block, Verbatim) else None
        lines += [_line(segments, colour) for segments in console.render_lines(block, unwrapped, pad=False)]
    return "\n".join(lines) + "\n"


def print_blocks(blocks: Iterable[RenderableType]) -> None:
    write(lay_out(blocks, terminal_width(), _wants_colour()))


def write(content: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    sys.stdout.write(content.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _wants_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")


def _line(segments: list[Segment], colour: bool) -> str:
    plain = "".join(segment.text for segment in segments).rstrip()
    # A CI runner obeys a log line that starts with "::", or holds "##[", wherever the words came from.
    is_command = re.match(r"\s*::(?!: )", plain) is not None  # "::: " marks the reference's line, and names no command
    if is_command or "##[" in plain:
        return plain.replace("##[", "##\\[").replace("::", "\\::", is_command)
    if not colour:
        return plain
    return "".join(s.style.render(s.text) if s.style else s.text for s in segments).rstrip()
