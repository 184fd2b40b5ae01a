"""Which lines of the user's code, and of the libraries that it calls, are running now."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

from portproof.ir.place import Place
from portproof_shared.ownership import owner

MAX_PLACES = 8
_ENTRIES = ("calling.py", "program.py", "script.py", "pipeline.py")  # files from which portproof calls the user's code
_places: dict[tuple[int, int], tuple[CodeType, Place]] = {}  # holds the code, so that its id stays its own


@functools.cache
def _owner(file: str) -> str:
    """As `owner`, but PyTorch's own lines are never the ones to show."""
    return "python" if f"-packages{os.sep}torch{os.sep}" in file else owner(file)


def place_of(frame: FrameType) -> Place:
    """What a frame is running now."""
    code, key = frame.f_code, (id(frame.f_code), frame.f_lasti)
    if key not in _places:
        if len(_places) > 65536:
            _places.clear()
        line, end_line, column, end_column = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
        span: Any = None if column is None else (line, column, end_line, end_column)
        _places[key] = code, Place(code.co_filename, frame.f_lineno, _owner(code.co_filename) == "library", span=span)
    return _places[key][1]


def user_places(frame: FrameType | None = None) -> tuple[Place, ...]:
    """The stack, innermost first, from the first frame outside torch and portproof back to portproof's call."""
    frame = frame or sys._getframe(1)
    places: list[Place] = []
    while frame is not None:
        code = frame.f_code
        whose = _owner(code.co_filename)
        if whose in ("user", "library"):
            places.append(place_of(frame))
        elif whose == "ours" and os.path.basename(code.co_filename) in _ENTRIES:
            break
        frame = frame.f_back
    # Deep library stacks must not crowd out the user's own call.
    library = [place for place in places if place.library][:2]
    return tuple(place for place in places if not place.library or place in library)[:MAX_PLACES]


def raised_at(error: BaseException) -> tuple[Place, ...]:
    """The lines of the port, innermost first, through which the exception behind this one came."""
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    places = [Place(frame.filename, frame.lineno or 1, _owner(frame.filename) == "library") for frame in frames[::-1]]
    return tuple(place for place in places if _owner(place.file) in ("user", "library"))
