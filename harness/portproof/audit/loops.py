"""The loops that a running script is in: how long they will run, and what else they call."""

from __future__ import annotations

import ast
import contextlib
import linecache
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from portproof.ir.place import Place
from portproof_shared.ownership import owner

_PASS_THROUGH = ("enumerate", "tqdm", "zip", "iter", "track")
_HARMLESS = ("len", "int", "range", "min", "max", "ceil")


@dataclass(frozen=True)
class Loop:
    length: int | None
    stepped: tuple[tuple[Any, Place], ...]  # each `x` of an `x.step()` in its body


def enclosing_loops() -> list[Loop]:
    """Innermost first, through all of the user's frames."""
    loops: list[Loop] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.endswith(("runpy>", "runpy.py")):
        if owner(frame.f_code.co_filename) == "user":
            with contextlib.suppress(SyntaxError, ValueError):
                loops += reversed(list(_loops_in(frame)))
        frame = frame.f_back
    return loops


def passes(loops: list[Loop]) -> int | None:
    lengths = [loop.length for loop in loops if loop.length]
    return math.prod(lengths) if loops and len(lengths) == len(loops) else None


def _loops_in(frame: FrameType) -> Iterator[Loop]:
    file, first = frame.f_code.co_filename, frame.f_code.co_firstlineno
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.For | ast.While) and first <= node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            calls = [call.func for call in ast.walk(node) if isinstance(call, ast.Call)]
            steps = [each for each in calls if isinstance(each, ast.Attribute) and each.attr == "step"]
            stepped = tuple((_value(each.value, frame), Place(file, each.lineno)) for each in steps)
            yield Loop(_length(node.iter, frame) if isinstance(node, ast.For) else None, stepped)


def _length(node: ast.expr, frame: FrameType) -> int | None:
    while isinstance(node, ast.Call) and _name(node) in _PASS_THROUGH and node.args:
        node = node.args[0]
    if isinstance(node, ast.Call) and _name(node) == "trange":
        node = ast.Call(ast.Name("range", ast.Load()), node.args, [])
    with contextlib.suppress(Exception):  # a generator has no length, and the user's __len__ may raise
        return len(_value(node, frame))
    return None


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _value(node: ast.expr, frame: FrameType) -> Any:
    """None unless it can be evaluated again without effects."""
    if all(_name(call) in _HARMLESS for call in ast.walk(node) if isinstance(call, ast.Call)):
        with contextlib.suppress(Exception):
            return eval(ast.unparse(node), {**frame.f_globals, **frame.f_locals})
    return None
