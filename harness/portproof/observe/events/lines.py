"""Choosing the lines to show for an event."""

from __future__ import annotations

import ast
import linecache

from portproof.ir.place import Place


def first_unshared(stack: tuple[Place, ...], other: tuple[Place, ...]) -> tuple[Place, ...]:
    """The line of `stack` in the innermost function that both stacks pass through: where their order is set."""
    own = [place for place in stack if not place.library]
    shared = 0
    for mine, theirs in zip(own[::-1], (place for place in other[::-1] if not place.library), strict=False):
        if mine != theirs:
            break
        shared += 1
    return tuple(own[: len(own) - shared][-1:] or own[:1])


def argument_lines(call: Place) -> tuple[Place, ...]:
    """The line that last set the variable given as the first argument of the call on this line."""
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(call.file)))))
    except (SyntaxError, ValueError):
        return ()
    names = {
        node.args[0].id
        for node in nodes
        if isinstance(node, ast.Call) and node.lineno == call.line and node.args and isinstance(node.args[0], ast.Name)
    }
    scopes = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.lineno <= call.line]
    start = max((scope.lineno for scope in scopes if call.line <= (scope.end_lineno or 0)), default=0)
    lines = [
        node.lineno
        for node in nodes
        if isinstance(node, (ast.Name, ast.Subscript))
        and isinstance(node.ctx, ast.Store)
        and getattr(getattr(node, "value", node), "id", None) in names
        and start <= node.lineno < call.line
    ]
    return (Place(call.file, max(lines), call.library),) if lines else ()
