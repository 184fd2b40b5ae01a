"""Stepping in while libraries are imported."""

import builtins
import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, Optional

# Takes a module and the function that runs its code.
Wrapper = Callable[[ModuleType, Callable[[ModuleType], None]], None]

# Keras imports these for its plots and audio files, which takes a third of its start-up.
_EAGER_IMPORTERS = ("keras.src.visualization.", "keras.src.utils.audio_dataset_utils")
_SELDOM_USED = ("matplotlib", "scipy", "cv2")


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, choose: Callable[[str], Optional[Wrapper]]) -> None:
        self._choose = choose

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        wrapper = self._choose(fullname)
        spec: Any = importlib.machinery.PathFinder.find_spec(fullname, path, target) if wrapper else None
        if wrapper is None or spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: wrapper(module, execute)
        return spec


def wrap_imports(choose: Callable[[str], Optional[Wrapper]]) -> None:
    """From now on, a module for whose name `choose` gives a wrapper is run through that."""
    sys.meta_path.insert(0, _Finder(choose))


def defer_seldom_used() -> None:
    """Let Keras import its plotting and audio libraries when it first uses them."""
    wrap_imports(lambda name: _run_deferring if name.startswith(_EAGER_IMPORTERS) else None)


def _run_deferring(module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
    vars(module)["__builtins__"] = dict(vars(builtins), __import__=_deferring_import)
    execute(module)


def _deferring_import(name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    package, _, inside = name.partition(".")
    if level or package not in _SELDOM_USED or "." in inside:
        return builtins.__import__(name, scope, local, fromlist, level)
    if fromlist:
        return SimpleNamespace(**{part: _Deferred(name, part) for part in fromlist})
    return SimpleNamespace(**{inside: _Deferred(package, inside)}) if inside else _Deferred(name)


class _Deferred:
    def __init__(self, module: str, member: Optional[str] = None) -> None:
        self._module, self._member = module, member

    def __getattr__(self, name: str) -> Any:
        if self._member is None:
            return getattr(importlib.import_module(self._module), name)
        return getattr(getattr(builtins.__import__(self._module, fromlist=[self._member]), self._member), name)
