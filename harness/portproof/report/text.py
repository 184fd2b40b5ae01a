"""Small pieces of wording that every view shares."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from portproof.ir.place import Place

# Control codes, line separators, direction overrides, lone surrogates, and the two code points that XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LIBRARY_ROOT = re.compile(r".*/(?:site|dist)-packages/")


def as_text(text: str) -> str:
    """`text` with everything that a terminal or a parser would act on spelt out. Line breaks stay."""
    spelt = _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
    return spelt.expandtabs(4)


def as_line(text: str) -> str:
    """As `as_text`, for a name or a path, which must stay on one line."""
    return as_text(text).replace("\n", "\\n")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(names: Sequence[str], shown: int = 1) -> str:
    """For example "Conv1 and 4 more"."""
    first = ", ".join(as_line(name) for name in names[:shown])
    return f"{first} and {len(names) - shown:,} more" if len(names) > shown else first


def error_text(error: float | None) -> str:
    if error is None:
        return ""
    return "0" if error == 0 else f"{error:.1e}"


def value_text(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


def share_text(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def size_text(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def shape_text(shape: Sequence[int] | None) -> str:
    if shape is None:
        return ""
    return "x".join(map(str, shape)) or "scalar"


def place_text(place: Place) -> str:
    return as_line(f"{_LIBRARY_ROOT.sub('', place.file)}:{place.line}")


def is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)
