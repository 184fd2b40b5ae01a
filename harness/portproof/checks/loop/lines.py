"""The port's lines that set its loop's numbers, and the edits to try there."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from portproof.ir.place import Place
from portproof.source import reading
from portproof.source.edits import Edit, Replace, SetArgument


def constants(paths: Sequence[str]) -> Iterator[tuple[Place, Any]]:
    for file in map(reading.read, paths):
        yield from ((file.place(node), node.value) for node in file.parents if isinstance(node, ast.Constant))


def spelling(paths: Sequence[str], number: float, within: float) -> list[Place]:
    """Where a number is written, as a setting or a flag's default is, far from the line that uses it."""
    return [place for place, value in constants(paths) if type(value) is float and abs(value - number) <= within]


def blocks(place: Place) -> list[Place]:
    """The loops and conditions around a line, innermost first."""
    file = reading.read(place.file)
    node = file.at(Place(place.file, place.line))
    around = file.around(node) if node else ()
    return [Place(place.file, each.lineno) for each in around if isinstance(each, ast.For | ast.While | ast.If)]


def conditions(place: Place) -> list[Place]:
    return [each for each in blocks(place)[:2] if isinstance(reading.syntax(each), ast.If)]


def periods(place: Place, right: int) -> Iterator[Edit]:
    """For a loop that repeats a line, or a condition that lets every so many through."""
    file, block = reading.read(place.file), reading.syntax(place)
    if isinstance(block, ast.For) and reading.called(block.iter) == "range":
        yield Replace(file.place(block.iter), f"range({right})")
    for node in ast.walk(block.test) if isinstance(block, ast.If) else ():
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            yield Replace(file.place(node.right), str(right))


def scheduler_settings(
    scheduler: Any, at: Place, rates: Mapping[int, float], period: int, total: int | None
) -> list[Edit]:
    """Those that give the reference's `rates`, for a scheduler that is stepped after every `period` updates."""
    drops = [step for step in sorted(rates) if rates.get(step - 1, rates[step]) > rates[step] * 1.0001]
    right: dict[str, Any] = {"T_max": total // period} if total else {}
    if drops:
        ticks, gamma = [step // period for step in drops], float(f"{rates[drops[0]] / rates[drops[0] - 1]:.5g}")
        right |= {"step_size": ticks[0], "milestones": ticks, "gamma": gamma}
    names = [name for name in right if hasattr(scheduler, name)]
    return [
        SetArgument(at, name, str(right[name]), position)
        for position, name in enumerate(names, 1)
        if not _is_close(getattr(scheduler, name), right[name])
    ]


def _is_close(ours: Any, right: Any) -> bool:
    return sorted(ours) == right if isinstance(right, list) else math.isclose(ours, right, rel_tol=1e-4)
