"""The line to edit for a setting: often not the constructor's own, but a constant or a function that it names."""

from __future__ import annotations

import ast
import functools
import linecache
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from portproof.ir.place import Place


def setting_lines(calls: Sequence[Place], words: Iterable[str], is_wrong: Callable[[float], bool]) -> tuple[Place, ...]:
    """Lines that feed these calls: first those with a wrong number, then the call, then those that name the setting."""
    words = set(words)
    calls = [place for place in calls if not place.library][:3]
    wrong, named = [], []
    for call in calls:
        nodes = list(_feeding(call))
        lines = [Place(call.file, node.lineno) for node in nodes if _word(node) in words]
        found = [Place(call.file, node.lineno) for node in nodes if _is_number(node) and is_wrong(node.value)]
        wrong += sorted(found, key=lambda place: place not in lines)
        named += lines
    wrong = list(dict.fromkeys(wrong))
    return tuple(dict.fromkeys((*wrong[:2], *calls[:1], *named, *calls[1:], *wrong[2:])))


def one_of(numbers: Iterable[float]) -> Callable[[float], bool]:
    numbers = [number for number in numbers if number]
    return lambda value: any(math.isclose(value, number, rel_tol=1e-4) for number in numbers)


def _is_number(node: Any) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def _word(node: Any) -> Any:
    return node.arg if isinstance(node, ast.keyword) else node.value if isinstance(node, ast.Constant) else None


def receiver_lines(call: Place) -> list[Place]:
    """The lines that set the variable whose method is called on this line, such as the `loss` of loss.backward()."""
    statement, definitions = _statement(call)
    names = [owner.id for owner in _receivers(statement) if isinstance(owner, ast.Name)] if statement else []
    lines = [node.lineno for name in names for node in definitions.get(name, ()) if node.lineno < call.line]
    return [Place(call.file, max(lines))] if lines else []


def _receivers(statement: ast.stmt) -> list[ast.expr]:
    calls = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return [function.value for function in calls if isinstance(function, ast.Attribute)]


def _statement(call: Place) -> tuple[ast.stmt | None, dict[str, list[ast.stmt]]]:
    """The statement on this line, and what defines each name that it can see."""
    linecache.checkcache(call.file)
    return _statement_in("".join(linecache.getlines(call.file)), call.line)


@functools.lru_cache(maxsize=32)
def _statement_in(source: str, line: int) -> tuple[ast.stmt | None, dict[str, list[ast.stmt]]]:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return None, {}
    around = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    scopes = [node for node in around if isinstance(node, ast.FunctionDef)]
    definitions: dict[str, list[ast.stmt]] = {}
    for node in (*module.body, *(inner for scope in scopes[-1:] for inner in ast.walk(scope))):
        if isinstance(node, ast.FunctionDef) and node not in scopes:
            definitions.setdefault(node.name, []).append(node)
        elif isinstance(node, ast.Assign):
            for name in (item for target in node.targets for item in ast.walk(target) if isinstance(item, ast.Name)):
                definitions.setdefault(name.id, []).append(node)
    return around[-1] if around else None, definitions


def _feeding(call: Place) -> Iterator[Any]:
    """The nodes of the statement on this line, then of whatever defines the names in it, and so on."""
    first, known = _statement(call)
    definitions = dict(known)
    queue = [first] if first else []
    for statement in queue:
        # `model` in model.parameters() leads to the network's numbers, and a scheduler's optimizer to its settings.
        receivers = _receivers(statement)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and node not in receivers and not node.id.startswith("opt"):
                queue += definitions.pop(node.id, ())
            elif isinstance(node, ast.keyword | ast.Constant):
                yield node
