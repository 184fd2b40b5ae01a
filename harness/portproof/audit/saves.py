"""Keeping a short audit from damaging the checkpoints of a real run."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from portproof.watch.patching import wrapped

_CHECKPOINTS = frozenset({".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl", ".safetensors"})
_ARRAYS = _CHECKPOINTS | {".npy", ".npz", ".pickle", ".mat", ".weights"}
_KEPT = ".before-audit"
_listeners: list[Callable[[str, tuple[Any, ...]], None]] = []


class Saves:
    """`torch.save` to a file that exists goes elsewhere; a checkpoint replaced in another way is put back."""

    def __init__(self, scratch: Path, is_training: Callable[[], bool]) -> None:
        self.read_arrays = False
        self._scratch, self._is_training, self._process = scratch, is_training, os.getpid()
        self._diverted: dict[Path, Path] = {}
        self._kept: dict[Path, Path] = {}
        self._new: dict[Path, bool] = {}  # whether it holds the audit's own steps, as against data made beforehand
        self._busy = False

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
        if event not in ("open", "os.rename", "os.remove") or self._busy or os.getpid() != self._process:
            return
        path = _path(details[1] if event == "os.rename" else details[0])
        if path is None:
            return
        if event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR):
            self.read_arrays |= path.suffix in _ARRAYS
            return
        is_ours = event == "os.rename" and _path(details[0]) in self._new
        if (path.suffix in _CHECKPOINTS or is_ours) and path not in self._new and self._scratch not in path.parents:
            self._keep(path)

    def _keep(self, path: Path) -> None:
        if path.is_file() and path not in self._kept:
            self._busy = True
            try:
                # Beside the original, so that it outlives even a killed audit.
                self._kept[path] = Path(shutil.copy2(path, path.with_name(path.name + _KEPT)))
            finally:
                self._busy = False
        elif not path.exists() and path not in self._kept:
            self._new[path] = self._is_training()

    def restore(self) -> None:
        for path, copy in self._kept.items():
            if copy.exists():
                copy.replace(path)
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
