"""Edits that act on the built model, for modules that no line of the user's builds alone."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from portproof.ir.place import Place
from portproof.source import reading
from portproof.source.edits import Edit, Insert, Replace


def once_built(stack: Sequence[Place], statements: str) -> list[Edit]:
    """Run statements, in which {model} is the model, just after the outermost call on a constructor's stack."""
    at = next((place for place in reversed(stack) if place.span and not place.library), None)
    if at is None or (found := reading.syntax(at)) is None:
        return []
    file = reading.read(at.file)
    statement = file.statement(found)
    if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
        return [Insert(at, statements.replace("{model}", statement.targets[0].id), after=True)]
    if isinstance(statement, ast.Return) and isinstance(statement.value, ast.Call):
        whole = file.place(statement.value)
        return [
            Insert(whole, "model = $it"),
            Replace(whole, "model"),
            Insert(at, statements.replace("{model}", "model")),
        ]
    return []


def path_code(root: str, path: str) -> str:
    """model.features[0].norm"""
    parts = filter(None, path.split("."))
    return root + "".join(f".{p}" if p.isidentifier() else f"[{p}]" if p.isdigit() else f"[{p!r}]" for p in parts)
