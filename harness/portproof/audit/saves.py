"""Keeping a short audit from damaging the checkpoints of a real run."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from portproof.observe.events.patching import wrapped

_CHECKPOINTS = frozenset({".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl", ".safetensors"})
_ARRAYS = _CHECKPOINTS | {".npy", ".npz", ".pickle", ".mat", ".weights"}
_FILE_EVENTS = frozenset({"open", "os.rename", "os.remove", "shutil.rmtree"})
_KEPT = ".before-audit"
_listeners: list[Callable[[str, tuple[Any, ...]], None]] = []


class Saves:
    """`torch.save` to a file that exists goes elsewhere; a checkpoint replaced in another way is put back."""

    def __init__(self, scratch: Path, is_training: Callable[[], bool]) -> None:
        self.read_arrays = False
        self._scratch, self._is_training, self._process = scratch, is_training, os.getpid()
        self._diverted: dict[Path, Path] = {}
        self._kept: dict[Path, Path] = {}
        self._shelters: list[Path] = []  # folders that hold the copies from removed folders
        self._new: dict[Path, bool] = {}  # whether it holds the audit's own steps, as against data made beforehand
        self._busy: set[int] = set()  # threads whose file events are now our own

    @property
    def protected(self) -> list[Path]:
        return [*self._diverted, *self._kept]

    def save(self, save: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if path := _path(f):
            if path.is_file() and path not in self._new:
                f = self._diverted.setdefault(path, self._scratch / f"{len(self._diverted)}{path.suffix}")
            elif path in self._new or not (path.exists() or path in self._kept):
                self._new[path] = self._is_training()
        save(obj, f, *args, **kwargs)

    def load(self, load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        path = _path(f)
        return load(self._diverted.get(path, f) if path else f, *args, **kwargs)

    def hear(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in _FILE_EVENTS or threading.get_ident() in self._busy or os.getpid() != self._process:
            return
        self._busy.add(threading.get_ident())
        try:
            self._before(event, details)
        finally:
            self._busy.remove(threading.get_ident())

    def _before(self, event: str, details: tuple[Any, ...]) -> None:
        path = _path(details[1] if event == "os.rename" else details[0])
        if path is None:
            return
        if event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR):
            self.read_arrays |= path.suffix in _ARRAYS
            return
        if event == "shutil.rmtree":
            self._keep_all_in(path)
            return
        source = _path(details[0]) if event == "os.rename" else None
        is_ours = source in self._new
        if source is not None and source.suffix in _CHECKPOINTS:  # as when checkpoints are rotated
            self._keep(source)
        if path.suffix in _CHECKPOINTS or is_ours:
            self._keep(path)

    def _keep(self, path: Path, copy: Path | None = None) -> None:
        if path in self._new or path in self._kept or self._scratch in path.parents:
            return
        if path.is_file():
            # Beside the original, so that it outlives even a killed audit.
            self._kept[path] = Path(shutil.copy2(path, copy or _spare_name(path)))
        elif not path.exists():
            self._new[path] = self._is_training()

    def _keep_all_in(self, folder: Path) -> None:
        """The copies go beside the folder, and so do those that were made inside it earlier."""
        inside = [path for path, copy in self._kept.items() if folder in copy.parents and copy.exists()]
        found = [path for path in folder.rglob("*") if path.suffix in _CHECKPOINTS and path.is_file()]
        unkept = [path for path in found if path not in self._new and path not in self._kept]
        if not (inside or unkept):
            return
        self._shelters.append(shelter := _spare_name(folder))
        for path in (*inside, *unkept):
            copy = shelter / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path in self._kept:
                self._kept[path] = self._kept[path].replace(copy)
            else:
                self._keep(path, copy)

    def restore(self) -> None:
        for path, copy in self._kept.items():
            if copy.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                copy.replace(path)
        for shelter in self._shelters:
            shutil.rmtree(shelter, ignore_errors=True)
        # Left in place, these would be resumed from.
        for path, is_trained in self._new.items():
            if is_trained:
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def guarding(is_training: Callable[[], bool]) -> Iterator[Saves]:
    _install_hook()
    with tempfile.TemporaryDirectory(prefix="portproof-audit-") as scratch:
        saves = Saves(Path(scratch).resolve(), is_training)
        _listeners.append(saves.hear)
        try:
            with wrapped(torch, "save", saves.save), wrapped(torch, "load", saves.load):
                yield saves
        finally:
            _listeners.remove(saves.hear)
            saves.restore()


@functools.cache
def _install_hook() -> None:
    """Python's audit hooks can't be removed, so there is one, for good."""

    def hook(event: str, details: tuple[Any, ...]) -> None:
        for listener in _listeners:
            listener(event, details)

    sys.addaudithook(hook)


def _path(file: Any) -> Path | None:
    return Path(os.path.realpath(os.fsdecode(file))) if isinstance(file, (str, bytes, os.PathLike)) else None


def _spare_name(path: Path) -> Path:
    """A copy that a killed audit left may be the only good one."""
    while os.path.lexists(path := path.with_name(path.name + _KEPT)):
        pass
    return path
