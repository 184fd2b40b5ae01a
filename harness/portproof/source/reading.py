"""From a place to the syntax that stands there."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from portproof.ir.place import Place, Span


@dataclass(frozen=True)
class File:
    """One file's syntax. A file that can't be read or parsed is an empty one."""

    path: str
    text: str
    tree: ast.Module
    parents: dict[ast.AST, ast.AST]

    def place(self, node: Any) -> Place:
        return Place(self.path, node.lineno, span=span_of(node))

    def code(self, node: ast.AST) -> str:
        """As the user wrote it, if that takes one line."""
        line, column, end_line, end_column = span_of(node)
        return self.lines[line - 1][column:end_column].decode() if line == end_line else ast.unparse(node)

    @functools.cached_property
    def lines(self) -> list[bytes]:
        return self.text.encode().splitlines()

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node, and then all that holds it."""
        yield node
        while node in self.parents:
            node = self.parents[node]
            yield node

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.around(node) if isinstance(each, ast.stmt))

    def function(self, node: ast.AST) -> ast.FunctionDef | None:
        return next((each for each in self.around(node) if isinstance(each, ast.FunctionDef)), None)

    def at(self, place: Place) -> ast.expr | ast.stmt | None:
        """The expression of a place's span, or the innermost statement on a bare line."""
        if place.span is None:
            holding = [n for n in self.parents if isinstance(n, ast.stmt) and n.lineno <= place.line <= span_of(n)[2]]
            return max(holding, key=lambda node: span_of(node)[:2], default=None)
        # Of a method call over several lines, Python gives the right end but starts at the method's name.
        start, end = place.span[:2], place.span[2:]
        ending = [node for node in self._by_end.get(end, ()) if span_of(node)[:2] <= start]
        return max(ending, key=lambda node: (span_of(node)[:2], isinstance(node, ast.expr)), default=None)

    @functools.cached_property
    def _by_end(self) -> dict[tuple[int, int], list[ast.expr | ast.stmt]]:
        found: dict[tuple[int, int], list[ast.expr | ast.stmt]] = {}
        for node in (node for node in self.parents if isinstance(node, ast.expr | ast.stmt)):
            found.setdefault(span_of(node)[2:], []).append(node)
        return found

    @functools.cached_property
    def imports(self) -> dict[str, str]:
        """What each imported name stands for: {"F": "torch.nn.functional"}."""
        found = {}
        for node in self.tree.body:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if isinstance(node, ast.ImportFrom):
                    found[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    root = alias.name.partition(".")[0]
                    found[alias.asname or root] = alias.name if alias.asname else root
        return found


def span_of(node: Any) -> Span:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def read(path: str) -> File:
    return parsed(path, "".join(linecache.getlines(path)))


@functools.lru_cache(maxsize=16)
def parsed(path: str, text: str) -> File:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])
    return File(path, text, tree, {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)})


def syntax(place: Place | None) -> Any:
    """The node of `ast` at a place, or None."""
    return place and read(place.file).at(place)


def code(place: Place) -> str:
    return read(place.file).code(syntax(place))


def called(node: ast.AST | None) -> str:
    """The last name of what is called: "Adam" for torch.optim.Adam(...). Empty for anything but a call."""
    function = getattr(node, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", "")


def call(place: Place, *names: str) -> Place | None:
    """The call of one of these names in the statement at a place."""
    file = read(place.file)
    node = file.at(place)
    found = (each for each in ast.walk(file.statement(node)) if called(each) in names) if node else ()
    return next(map(file.place, found), None)


def argument(node: ast.AST | None, name: str, position: int | None = None) -> ast.expr | None:
    """A call's argument, or a dict's value."""
    if isinstance(node, ast.Dict):
        return next(
            (value for key, value in zip(node.keys, node.values, strict=True) if getattr(key, "value", 0) == name), None
        )
    if not isinstance(node, ast.Call):
        return None
    named = next((keyword.value for keyword in node.keywords if keyword.arg == name), None)
    if named or position is None or any(isinstance(each, ast.Starred) for each in node.args[: position + 1]):
        return named
    return node.args[position] if position < len(node.args) else None
