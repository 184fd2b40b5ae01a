"""Telling which framework some code is written for, by reading its imports rather than running them."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

Framework = Literal["tensorflow", "torch"]

_TENSORFLOW = ("tensorflow", "keras", "tf_keras", "tf_slim", "sonnet", "tflearn", "tensorlayer")
_TORCH = ("torch", "torchvision", "torchaudio", "timm", "spikingjelly", "snntorch", "lightning", "pytorch_lightning")
_MAX_FILES = 200


def of_object(thing: Any) -> Framework | None:
    if isinstance(thing, dict):
        thing = list(thing.values())
    if isinstance(thing, list | tuple):
        return of_object(thing[0]) if thing else None
    kind = thing if isinstance(thing, type) else type(thing)
    return _decide({base.__module__ for base in kind.__mro__})


def of_module(name: str, folder: Path) -> Framework | None:
    """`name` is dotted, and may end in the name of something in the module."""
    local = map(of_file, _files_of(name, [folder]))
    return _decide({name}) or next(filter(None, local), None) or _by_requirements({name})


def of_file(file: Path, stated_roots: Sequence[Path] = ()) -> Framework | None:
    """The nearest imports decide: the file's own, then those of the neighbours that it imports."""
    seen, level = {file}, [file]
    roots = [file.parent]
    every_name: set[str] = set()
    while level and len(seen) < _MAX_FILES:
        names = {name for path in level for name in _imports(path)}
        if framework := _decide(names):
            return framework
        if len(roots) == 1:  # code that extends sys.path usually adds a folder beside it
            roots += sorted(path for path in file.parent.glob("[!.]*") if path.is_dir())
        near = [*stated_roots, *roots, *(path.parent for path in level)]
        level = sorted({path for name in names for path in _files_of(name, near)} - seen)
        seen.update(level)
        every_name |= names
    return _by_requirements(every_name)


def _by_requirements(names: set[str]) -> Framework | None:
    """For code that imports only libraries of models, such as segmentation_models_pytorch: what those need."""
    packages = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    if not packages:
        return None
    from importlib import metadata

    distributions = metadata.packages_distributions()
    required = [
        line for name in packages for one in distributions.get(name, ()) for line in metadata.requires(one) or ()
    ]
    return _decide({re.split(r"[^\w]", line)[0] for line in required if "extra" not in line})


def _decide(names: set[str]) -> Framework | None:
    packages = {name.partition(".")[0] for name in names}
    models = {name.rpartition(".")[2] for name in names if name.startswith("transformers.")}
    if any(package.startswith(_TENSORFLOW[:2]) or package in _TENSORFLOW for package in packages):
        return "tensorflow"
    if any(model.startswith("TF") for model in models):
        return "tensorflow"
    if not packages.isdisjoint(_TORCH) or any("Model" in model or "For" in model for model in models):
        return "torch"
    return None


def _imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # importing the file will say what is wrong with it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" if node.module else alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "transformers":
            yield f"transformers.{node.attr}"


def _files_of(name: str, roots: list[Path]) -> Iterator[Path]:
    parts = name.split(".")
    for root in dict.fromkeys(roots):
        for depth in range(len(parts), 0, -1):
            stem = root.joinpath(*parts[:depth])
            yield from (path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file())
