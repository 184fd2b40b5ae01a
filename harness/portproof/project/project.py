"""One port: its two sides and its settings."""

from __future__ import annotations

import fnmatch
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from portproof.errors import UserError
from portproof.project.inputs import check_input_file, live_inputs, parse_input
from portproof.project.settings import InputSpec, Settings
from portproof.project.source import Source
from portproof.project.spelling import folded, locate
from portproof.project.toml import read_settings, settings_from

ONNX_REFERENCE = "reference.onnx"  # stands in for reference.py


@dataclass(frozen=True)
class Project:
    name: str
    folder: Path  # absolute
    settings: Settings
    reference: Source
    port: Source
    scratch: Any = field(default=None, repr=False)  # keeps the files of live inputs until the project goes

    @classmethod
    def from_folder(cls, path: str | os.PathLike[str]) -> Project:
        """Either Python file may be absent: `record` needs no port, and a stored trace no reference."""
        folder = Path(os.path.abspath(os.path.expanduser(path)))
        if not folder.is_dir():
            problem = "is a file, not a port's folder" if folder.exists() else "does not exist"
            raise UserError(
                f"{path} {problem}. Name a folder with reference.py and port.py; `portproof init` makes one."
            )
        file = locate(folder, "port.toml")
        settings = read_settings(file) if file.exists() else Settings()
        if settings.port.words:
            return cls._of_scripts(folder.name, folder, settings)
        reference, port = (Source(name, folder, file=locate(folder, name)) for name in ("reference.py", "port.py"))
        if not locate(folder, "reference.py").exists() and (folder / ONNX_REFERENCE).exists():
            reference = Source.parse(ONNX_REFERENCE, folder)
        return cls._of(folder.name, folder, settings, reference, port)

    @classmethod
    def from_specs(
        cls, reference: str, port: str, inputs: Sequence[str] = (), table: Mapping[str, Any] | None = None
    ) -> Project:
        """Two sides as the command line names them; `inputs` as for --input, `table` as in port.toml."""
        folder = Path.cwd()
        settings = settings_from({**(table or {}), "inputs": dict(map(parse_input, inputs))}, "--input")
        sides = Source.parse(reference, folder), Source.parse(port, folder)
        return cls._of(port, folder, settings, *sides)

    @classmethod
    def from_scripts(cls, reference: str, port: str) -> Project:
        """Two command lines, each as it would follow `python`."""
        tables = {"reference": script_table(reference), "port": script_table(port)}
        settings = settings_from(tables, "--scripts")
        return cls._of_scripts(settings.port.script or settings.port.module or "", Path.cwd(), settings)

    @classmethod
    def _of_scripts(cls, name: str, folder: Path, settings: Settings) -> Project:
        reference = Source.script(settings.reference.words, folder, "tensorflow")
        return cls._with_roots(name, folder, settings, reference, Source.script(settings.port.words, folder, "torch"))

    @classmethod
    def from_objects(
        cls, reference: Any, port: Any, inputs: Any = None, targets: Any = None, table: Mapping[str, Any] | None = None
    ) -> Project:
        """Each side is a model, a function that builds one, a module of functions, or text as for from_specs."""
        folder = Path.cwd()
        tables, scratch = live_inputs(inputs, targets)
        settings = settings_from({**(table or {}), **tables}, "compare()")
        sides = [
            Source.parse(os.fspath(side), folder)
            if isinstance(side, str | os.PathLike)
            else Source(label, folder, live=side, by_position=not isinstance(inputs, Mapping))
            for label, side in (("the reference", reference), ("the port", port))
        ]
        name = getattr(port, "__name__", type(port).__name__) if sides[1].live is not None else sides[1].label
        return replace(cls._of(name, folder, settings, *sides), scratch=scratch if os.listdir(scratch.name) else None)

    @classmethod
    def _of(cls, name: str, folder: Path, settings: Settings, reference: Source, port: Source) -> Project:
        for role, spec in (*settings.inputs.items(), *settings.targets.items()):
            if spec.file is not None:
                check_input_file(role, spec, locate(folder, spec.file))
        unnamed = not settings.inputs
        reference = replace(
            reference, by_position=reference.by_position or unnamed, stated_framework=settings.reference.framework
        )
        weights = locate(folder, settings.port.weights) if settings.port.weights else None
        port = replace(port, by_position=port.by_position or unnamed, stated_framework="torch", weights=weights)
        return cls._with_roots(name, folder, settings, reference, port)

    @classmethod
    def _with_roots(cls, name: str, folder: Path, settings: Settings, *sides: Source) -> Project:
        reference, port = (
            replace(
                side, roots=tuple(os.path.relpath(locate(folder, root), folder) for root in table.path) or side.roots
            )
            for side, table in zip(sides, (settings.reference, settings.port), strict=True)
        )
        return cls(name, folder, settings, reference, port)

    def trusting_model_code(self) -> Project:
        reference, port = (replace(side, trust_model_code=True) for side in (self.reference, self.port))
        return replace(self, reference=reference, port=port)

    def input_specs(self) -> list[dict[str, Any]]:
        """The inputs as portproof_shared.batches.make_batch takes them."""
        return self._specs(self.settings.inputs)

    def target_specs(self) -> list[dict[str, Any]]:
        return self._specs(self.settings.targets)

    def _specs(self, table: Mapping[str, InputSpec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "shape": None, "dtype": None, "range": None, "file": str(locate(self.folder, spec.file))}
            if spec.file is not None
            else {"name": name, "file": None, **spec.model_dump(mode="json", include={"shape", "dtype", "range"})}
            for name, spec in table.items()
        ]

    def sample_files(self) -> list[Path]:
        return self.matching(self.settings.samples)

    def matching(self, patterns: Sequence[str]) -> list[Path]:
        """The files that these globs name, whatever their letter case: by pattern, then by name."""
        found: list[Path] = []
        for pattern in patterns:
            path = self.folder / os.path.expanduser(pattern)
            if path.is_dir():
                path = path / "**" / "*"
            root = self.folder if path.is_relative_to(self.folder) else Path(path.anchor)
            found += [path] if path.is_file() else sorted(_glob(root, path.relative_to(root).parts))
        return list(dict.fromkeys(Path(os.path.normpath(path)) for path in found))


def script_table(command: str) -> dict[str, Any]:
    """A side's table in port.toml."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UserError(f"Can't read the command line {command!r}: {error}.") from error
    words = words[1:] if words and re.fullmatch(r"python[\d.]*", words[0]) else words
    if not words or words == ["-m"]:
        raise UserError(
            f'{command!r} names no script. Write it as it would follow `python`, such as "train.py --data small".'
        )
    return {"module": words[1], "args": words[2:]} if words[0] == "-m" else {"script": words[0], "args": words[1:]}


def _glob(root: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    if not parts:
        if root.is_file():
            yield root
        return
    if parts[0] != "**" and (root / parts[0]).is_dir():
        yield from _glob(root / parts[0], parts[1:])
        return
    # As in a shell, * passes over hidden files, such as the ._ twins that macOS leaves.
    entries = [e for e in root.iterdir() if parts[0][0] == "." or e.name[0] != "."] if root.is_dir() else []
    if parts[0] == "**":
        yield from _glob(root, parts[1:] or ("*",))
        for entry in entries:
            if entry.is_dir() and not entry.is_symlink():
                yield from _glob(entry, parts)
        return
    for entry in entries:
        if fnmatch.fnmatchcase(folded(entry.name), folded(parts[0])):
            yield from _glob(entry, parts[1:])
