"""The line to edit for a setting: often not the constructor's own, but a constant or a function that it names."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from portproof.ir.place import Place
from portproof.source.reading import File, argument, read


def wrong_numbers(calls: Sequence[Place], is_wrong: Callable[[float], bool]) -> list[Place]:
    """The numbers that feed these calls and look wrong, nearest first."""
    found = [(call.file, node) for call in _own(calls) for node in _feeding(call) if isinstance(node, ast.Constant)]
    numbers = [(file, node) for file, node in found if type(node.value) in (int, float)]
    return list(dict.fromkeys(read(file).place(node) for file, node in numbers if is_wrong(node.value)))  # type: ignore[arg-type]


def setting_lines(calls: Sequence[Place], words: Iterable[str], is_wrong: Callable[[float], bool]) -> tuple[Place, ...]:
    """Lines that feed these calls: first those with a wrong number, then the call, then those that name the setting."""
    words, calls = set(words), _own(calls)
    named = [Place(call.file, node.lineno) for call in calls for node in _feeding(call) if _word(node) in words]
    lines = dict.fromkeys(Place(place.file, place.line) for place in wrong_numbers(calls, is_wrong))
    wrong = sorted(lines, key=lambda place: place not in named)
    return tuple(dict.fromkeys((*wrong[:2], *calls[:1], *named, *calls[1:], *wrong[2:])))


def one_of(numbers: Iterable[float], tolerance: float = 1e-4) -> Callable[[float], bool]:
    numbers = [number for number in numbers if number]
    return lambda value: any(math.isclose(value, number, rel_tol=tolerance) for number in numbers)


def receiver_lines(call: Place) -> list[Place]:
    """The line that set the variable whose method is called on this line, such as the `loss` of loss.backward()."""
    file = read(call.file)
    node = file.at(call)
    if node is None:
        return []
    inside = [each for owner in _receivers(file.statement(node)) for each in ast.walk(owner)]
    definitions = _definitions(file, node)
    found = [each for name in inside if isinstance(name, ast.Name) for each in definitions.get(name.id, ())]
    lines = [each.lineno for each in found if each.lineno < call.line and file.function(each) is file.function(node)]
    return [Place(call.file, max(lines))] if lines else []


def defining_lines(call: Place) -> list[Place]:
    """The lines that work out what an expression reads, nearest first. Of a function, its last."""
    ends = [
        each.body[-1] if isinstance(each, ast.FunctionDef) else each
        for each in _statements(call, of_expression=True)[1:]
    ]
    return [Place(call.file, each.lineno) for each in ends]


def group_places(call: Place) -> list[Place]:
    """The dicts that an optimizer's groups are written as."""
    tables = [node for each in _statements(call) for node in ast.walk(each) if isinstance(node, ast.Dict)]
    return [read(call.file).place(node) for node in tables if argument(node, "params")]


def periodic_lines(function: Place) -> list[Place]:
    """Where a file takes a remainder, as a step does to act now and then."""
    file = read(function.file)
    return [file.place(node) for node in file.parents if isinstance(getattr(node, "op", None), ast.Mod)]


def without_loop(call: Place) -> Place:
    """The statement at a place, or the loops and `with` blocks that hold nothing else."""
    file = read(call.file)
    node = file.at(call)
    if node is None:
        return call
    statement: ast.AST = file.statement(node)
    while isinstance(block := file.parents[statement], ast.For | ast.With) and block.body == [statement]:
        statement = block
    return file.place(statement)


def calls_of(path: str, names: Iterable[str]) -> list[Place]:
    """Where a file calls one of these classes or functions."""
    file, names = read(path), set(names)
    calls = [node for node in ast.walk(file.tree) if isinstance(node, ast.Call)]
    return [file.place(node) for node in calls if getattr(node.func, "attr", getattr(node.func, "id", "")) in names]


def _own(calls: Sequence[Place]) -> list[Place]:
    return [place for place in calls if not place.library][:3]


def _word(node: Any) -> Any:
    return node.arg if isinstance(node, ast.keyword) else node.value


def _receivers(statement: ast.AST) -> list[ast.expr]:
    calls = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return [function.value for function in calls if isinstance(function, ast.Attribute)]


def _definitions(file: File, node: ast.AST) -> dict[str, list[ast.stmt]]:
    """What defines each name that this node can see."""
    scope = file.function(node)
    definitions: dict[str, list[ast.stmt]] = {}
    for each in (*file.tree.body, *(ast.walk(scope) if scope else ())):
        if isinstance(each, ast.FunctionDef) and each is not scope:
            definitions.setdefault(each.name, []).append(each)
        elif isinstance(each, ast.Assign):
            for name in (item for target in each.targets for item in ast.walk(target) if isinstance(item, ast.Name)):
                if isinstance(name.ctx, ast.Store):
                    definitions.setdefault(name.id, []).append(each)
    # A setting may be an attribute, of a class or set in a constructor.
    for each in (
        each for each in file.parents if isinstance(each, ast.Assign) and isinstance(each.value, ast.Constant)
    ):
        target, is_in_class = each.targets[0], isinstance(file.parents[each], ast.ClassDef)
        if isinstance(target, ast.Attribute) or (is_in_class and isinstance(target, ast.Name)):
            definitions.setdefault(f".{getattr(target, 'attr', None) or target.id}", []).append(each)  # type: ignore[union-attr]
    return definitions


def _statements(call: Place, of_expression: bool = False) -> list[Any]:
    """The statement on this line, then whatever defines the names in it, and so on."""
    file = read(call.file)
    first = file.at(call)
    definitions = _definitions(file, first) if first else {}
    queue = [first if of_expression else file.statement(first)] if first else []
    for statement in queue:
        # `model` in model.parameters() leads to the network's numbers, and a scheduler's optimizer to its settings.
        receivers = _receivers(statement)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and node not in receivers and not node.id.startswith(("opt", "model")):
                queue += definitions.pop(node.id, ())
            elif isinstance(node, ast.Attribute):
                queue += definitions.pop(f".{node.attr}", ())
    return queue


def _feeding(call: Place) -> Iterator[Any]:
    """The constants and keywords that go into the statement on this line."""
    return (
        node for each in _statements(call) for node in ast.walk(each) if isinstance(node, ast.keyword | ast.Constant)
    )
