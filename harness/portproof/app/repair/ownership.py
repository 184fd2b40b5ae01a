"""Which files are the port's own, and so may be edited."""

from __future__ import annotations

import ast
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from portproof.project.project import Project
from portproof.source import reading
from portproof_shared.ownership import owner


def editable(project: Project, read_by_reference: Iterable[str] = ()) -> Callable[[str], bool]:
    """Python under the port's roots. To edit what the reference imports too would be to edit the reference."""

    def roots(side: str) -> list[Path]:
        file, stated = getattr(project, side).file, getattr(getattr(project.settings, side), "path", ())
        folders = [project.folder, *([file.parent] if file else []), *(project.folder / root for root in stated)]
        return [folder.resolve() for folder in folders]

    @functools.cache
    def of_reference() -> set[Path]:
        source, folders = project.reference, roots("reference")
        first = [source.file] if source.file else _files_of(source.module or "", folders)
        return _with_imports([*first, *(project.folder / file for file in read_by_reference)], folders)

    @functools.cache
    def may_edit(file: str) -> bool:
        path = Path(file).resolve()
        is_own = owner(file) == owner(str(path)) == "user" and any(map(path.is_relative_to, roots("port")))
        return is_own and os.path.isabs(file) and path.suffix == ".py" and path not in of_reference()

    return may_edit


def _with_imports(files: list[Path], roots: list[Path]) -> set[Path]:
    found: set[Path] = set()
    while files:
        path = files.pop().resolve()
        if path in found or path.suffix != ".py":
            continue
        found.add(path)
        for node in reading.read(str(path)).parents:
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
                folders = list(path.parents[level - 1 : level]) if level else [*roots, path.parent]
                files += (file for alias in node.names for file in _files_of(f"{package}.{alias.name}", folders))
    return found


def _files_of(module: str, roots: list[Path]) -> Iterator[Path]:
    """What importing a module runs: its own file and those of its packages."""
    for path in roots:
        for part in filter(None, module.split(".")):
            path = path / part
            yield from (file for file in (path.with_name(f"{part}.py"), path / "__init__.py") if file.is_file())
