"""Following a name from where it is used to where its value is written."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from portproof.ir.place import Place
from portproof.source import reading
from portproof.source.edits import Edit, Remove
from portproof.source.reading import File


def written_at(file: File, node: ast.expr, callers: Sequence[Place], builders: Sequence[Place] = ()) -> Place | None:
    """The literal behind a name: in a constant, a default, or the call that passes it.

    `callers` is the stack outside the function that holds `node`, and `builders` the one that constructed its `self`.
    """
    if isinstance(node, ast.Constant | ast.UnaryOp | ast.Tuple):
        return file.place(node)
    function = file.function(node)
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
        owner = next((each for each in file.around(node) if isinstance(each, ast.ClassDef)), None)
        value = _assigned(owner, ast.unparse(node)) if owner else None
        is_building = function is not None and function.name == "__init__"
        return written_at(file, value, callers if is_building else builders) if value else None
    if not isinstance(node, ast.Name):
        is_imported = isinstance(node, ast.Attribute) and ast.unparse(node).partition(".")[0] in file.imports
        return file.place(node) if is_imported else None
    if function and (value := _assigned(function, node.id)):
        return written_at(file, value, callers, builders) if value.lineno < node.lineno else None
    if function and node.id in (each.arg for each in (*function.args.args, *function.args.kwonlyargs)):
        return _passed(file, function, node.id, callers)
    value = _assigned(ast.Module([each for each in file.tree.body if isinstance(each, ast.Assign)], []), node.id)
    return written_at(file, value, ()) if value and (function or value.lineno < node.lineno) else None


def _assigned(scope: ast.AST, name: str) -> ast.expr | None:
    """The value of the only assignment to a name."""
    values = []
    for node in (each for each in ast.walk(scope) if isinstance(each, ast.Assign)):
        target, value = node.targets[0], node.value
        is_several = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
        pairs = zip(target.elts, value.elts, strict=False) if is_several else [(target, value)]  # type: ignore[attr-defined]
        values += [value for target, value in pairs if ast.unparse(target) == name]
    return values[0] if len(values) == 1 else None


def _passed(file: File, function: ast.FunctionDef, name: str, callers: Sequence[Place]) -> Place | None:
    arguments = function.args
    names = [each.arg for each in arguments.args if each.arg != "self"]
    if callers and not callers[0].library:
        given = reading.argument(reading.syntax(callers[0]), name, names.index(name) if name in names else None)
        if given is not None:
            return written_at(reading.read(callers[0].file), given, callers[1:])
    defaults = dict(zip(reversed(names), reversed(arguments.defaults), strict=False))
    default = (
        defaults | dict(zip((each.arg for each in arguments.kwonlyargs), arguments.kw_defaults, strict=True))
    ).get(name)
    return written_at(file, default, ()) if default else None


def unused(at: Place, code: str = "") -> list[Edit]:
    """Removes the assignments that only the expression at `at` needs, once `code` stands in its place."""
    file = reading.read(at.file)
    old = file.at(at)
    function = file.function(old) if old else None
    if not (old and function):
        return []
    needed = set(re.findall(r"\w+", code))
    gone = set(ast.walk(old))
    edits: list[Edit] = []
    for statement in reversed(
        [each for each in function.body if isinstance(each, ast.Assign) and each.lineno < at.line]
    ):
        names = {node.id for node in ast.walk(statement.targets[0]) if isinstance(node, ast.Name)}
        reads = [
            n for n in ast.walk(function) if isinstance(n, ast.Name) and n.id in names and isinstance(n.ctx, ast.Load)
        ]
        if reads and gone.issuperset(reads) and needed.isdisjoint(names) and statement not in set(file.around(old)):
            gone.update(ast.walk(statement))
            edits.append(Remove(Place(at.file, statement.lineno)))
    return edits
