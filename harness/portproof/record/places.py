"""Which lines of the user's code, and of the libraries that it calls, are running now."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from types import FrameType

from portproof.graph.place import Place

MAX_PLACES = 8
_HARNESS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_OURS = tuple(os.path.join(_HARNESS, package) + os.sep for package in ("portproof", "portproof_tf"))
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep


@functools.cache
def _owner(file: str) -> str:
    """One of "ours", "hidden" (torch and Python itself), "library" and "user"."""
    if file.startswith(_OURS):
        return "ours"
    parts = file.split(os.sep)
    for folder in ("site-packages", "dist-packages"):
        if folder in parts:
            return "hidden" if parts[parts.index(folder) + 1] == "torch" else "library"
    return "hidden" if file.startswith((_STANDARD_LIBRARY, "<frozen", "<string>")) else "user"


@functools.lru_cache(maxsize=65536)
def _place(file: str, line: int) -> Place:
    return Place(file, line, library=_owner(file) == "library")


def user_places(frame: FrameType | None = None) -> tuple[Place, ...]:
    """The stack, innermost first, from the first frame outside torch and portproof back to portproof's call."""
    frame = frame or sys._getframe(1)
    places: list[Place] = []
    while frame is not None:
        code = frame.f_code
        owner = _owner(code.co_filename)
        if owner in ("user", "library"):
            places.append(_place(code.co_filename, frame.f_lineno))
        elif owner == "ours" and os.path.basename(code.co_filename) in ("calling.py", "functions.py", "program.py"):
            break
        frame = frame.f_back
    # Deep library stacks must not crowd out the user's own call.
    library = [place for place in places if place.library][:2]
    return tuple(place for place in places if not place.library or place in library)[:MAX_PLACES]
