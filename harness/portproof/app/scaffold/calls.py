"""How to call what builds a model, read from its source. Nothing is imported, since either framework may be absent."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_SETTINGS = re.compile(r"config|cfg|conf$|hparams|params|settings|options", re.IGNORECASE)
_MOST_HOPS = 8  # of imports and base classes


@dataclass(frozen=True)
class Definition:
    module: str
    name: str
    node: ast.stmt


@dataclass(frozen=True)
class Argument:
    """A parameter with no default, and the expression for it if the source leaves no choice."""

    name: str
    module: str = ""  # to import for `code`
    code: str = ""


class Sources:
    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots

    def arguments(self, module: str, name: str) -> list[Argument]:
        builder = self._find(module, name)
        return [self._argument(parameter, home) for parameter, home in self._required(builder)]

    def _argument(self, parameter: ast.arg, home: Definition) -> Argument:
        """An annotation names the config's class. Without one, it is the only such class or function in sight."""
        if parameter.annotation is not None:
            found = [self._find(home.module, ast.unparse(parameter.annotation).strip("'"))]
        elif _SETTINGS.search(parameter.arg):
            modules = (home.module, f"{self._package(home.module, 1)}.config".lstrip("."))
            named = [(each, name) for each in modules for name, _ in self._bindings(each) if _SETTINGS.search(name)]
            found = [self._find(*each) for each in named]
        else:
            found = []
        usable = {
            Argument(parameter.arg, each.module, f"{each.module}.{each.name}()")
            for each in found
            if each and isinstance(each.node, ast.ClassDef | ast.FunctionDef) and not self._required(each)
        }
        return usable.pop() if len(usable) == 1 else Argument(parameter.arg)

    def _required(self, builder: Definition | None, hops: int = _MOST_HOPS) -> list[tuple[ast.arg, Definition]]:
        if builder is None or not hops:
            return []
        function, is_class = builder.node, isinstance(builder.node, ast.ClassDef)
        if isinstance(function, ast.ClassDef):
            body, bases = function.body, function.bases
            own = [each for each in body if isinstance(each, ast.FunctionDef) and each.name == "__init__"]
            if not own:  # the fields of a dataclass, and what the bases need
                fields = [each for each in body if isinstance(each, ast.AnnAssign) and each.value is None]
                parents = [self._find(builder.module, ast.unparse(base)) for base in bases]
                inherited = [each for parent in parents for each in self._required(parent, hops - 1)]
                return inherited + [(ast.arg(ast.unparse(each.target), each.annotation), builder) for each in fields]
            function = own[-1]
        if not isinstance(function, ast.FunctionDef):
            return []
        taken = function.args
        required = taken.args[is_class : len(taken.args) - len(taken.defaults)]
        required += [each for each, default in zip(taken.kwonlyargs, taken.kw_defaults, strict=True) if not default]
        return [(each, builder) for each in required]

    def _find(self, module: str, dotted: str, hops: int = _MOST_HOPS) -> Definition | None:
        """What a name means in a module, through any imports."""
        name, _, rest = dotted.partition(".")
        bound = dict(self._bindings(module)).get(name) if module else None
        if isinstance(bound, ast.stmt):
            return None if rest else Definition(module, name, bound)
        if rest and self._file(inner := f"{module}.{name}".lstrip(".")):
            return self._find(inner, rest, hops)
        return self._find("", f"{bound}.{rest}".rstrip("."), hops - 1) if bound and hops else None

    def _bindings(self, module: str) -> Iterator[tuple[str, ast.stmt | str]]:
        """Each top-level name, with its definition or the full name that it is imported from."""
        try:
            body = ast.parse(file.read_bytes()).body if (file := self._file(module)) else []
        except (OSError, SyntaxError, ValueError):
            return  # running it will say what is wrong
        for node in body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                yield node.name, node
            elif isinstance(node, ast.ImportFrom):
                origin = ".".join(filter(None, (self._package(module, node.level), node.module)))
                yield from ((each.asname or each.name, f"{origin}.{each.name}") for each in node.names)
            elif isinstance(node, ast.Import):
                for each in node.names:
                    top = each.name.partition(".")[0]
                    yield each.asname or top, each.name if each.asname else top

    def _package(self, module: str, level: int) -> str:
        """What `level` dots stand for in that module."""
        is_package = (file := self._file(module)) is not None and file.stem == "__init__"
        return ".".join([*module.split("."), *[""] * is_package][:-level]) if level else ""

    def _file(self, module: str) -> Path | None:
        """A package with no __init__.py is its folder."""
        stems = [root.joinpath(*module.split(".")) for root in self._roots]
        paths = (path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"), stem))
        return next((path for path in paths if path.exists()), None)
