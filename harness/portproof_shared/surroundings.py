"""What one side's code sees while it runs: its folder, its own modules, no arguments, a private stdout."""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
import tempfile
import weakref
from types import CodeType, ModuleType
from typing import Any, ClassVar, Dict, Iterator, List, Optional, Sequence, Set

from portproof_shared.errors import UserError
from portproof_shared.ownership import owner

PRINTED_LINES = 20
_PRINTED_BYTES = 8000


class SourceLoader(importlib.machinery.SourceFileLoader):
    """Never uses __pycache__, which misses an edit that keeps a file's size within one second."""

    drafts: ClassVar[Dict[str, str]] = {}  # by path: edited text that runs in place of what the file holds

    def get_code(self, fullname: str) -> CodeType:
        if self.path in self.drafts:
            return compile(self.drafts[self.path], self.path, "exec", dont_inherit=True)
        with open(self.path, "rb") as source:
            return compile(source.read(), self.path, "exec", dont_inherit=True)


class _UserModuleFinder(importlib.abc.MetaPathFinder):
    """Python's own path search, noting which of the modules that it finds are the user's."""

    def __init__(self) -> None:
        self.names: Set[str] = set()

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(fullname, path, target)
        if spec is None:
            return None
        location = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
        if location is None or owner(location) != "user":
            return spec
        if isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = SourceLoader(fullname, location)
        if not isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):  # those can't be loaded twice
            self.names.add(fullname)
        return spec


class _Output:
    """A side's stdout and stderr. A logger that keeps it writes to the real stderr once the side is not running."""

    def __init__(self, path: Optional[str]) -> None:
        # A real file, since research code reaches for sys.stdout.buffer and sys.stdout.fileno().
        text: Dict[str, Any] = {"buffering": 1, "encoding": "utf-8"}
        self.file: Any = open(path, "a+", **text) if path else tempfile.TemporaryFile("a+", **text)  # noqa: SIM115
        self.capturing = False
        weakref.finalize(self, self.file.close)

    def write(self, text: str) -> Any:
        return (self.file if self.capturing or sys.stderr is self else sys.stderr).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)

    def flush(self) -> None:
        if not self.file.closed:
            self.file.flush()


class Surroundings:
    """A side's modules stay in sys.modules until another side runs, so that its model works between calls."""

    _resident: Optional["Surroundings"] = None

    def __init__(self, folder: str, script: str, printed: Optional[str] = None, roots: Sequence[str] = ()) -> None:
        self.folder = folder
        self._roots = [folder, *(os.path.normpath(os.path.join(folder, root)) for root in roots)]
        for stated, root in zip(roots, self._roots[1:]):
            if not os.path.isdir(root):
                raise UserError("`path` in port.toml names {}, but there is no folder {}.".format(stated, root))
        self._argv = [script]
        self._path = [*self._roots, *sys.path]
        self._directory = folder
        self._finder = _UserModuleFinder()
        self._modules: Dict[str, ModuleType] = {}
        self._shadowed: Dict[str, ModuleType] = {}
        self._depth = 0
        self._printed: Any = _Output(printed)

    def adopt(self, module: ModuleType) -> None:
        """Register a module that was loaded by path as this side's."""
        self._finder.names.add(module.__name__)
        sys.modules[module.__name__] = module

    def printed(self) -> str:
        """The last lines that this side's code printed."""
        if self._printed.closed:
            return ""
        self._printed.flush()
        return last_lines(self._printed.buffer)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        if Surroundings._resident is not self:
            self._move_in()
        outer = (sys.path[:], sys.argv, sys.stdout, sys.stderr, os.getcwd())
        outermost = self._depth == 0
        self._depth += 1
        try:
            if outermost:
                os.chdir(self._directory)
                sys.path[:] = self._path
                sys.argv = self._argv
                sys.stdout = sys.stderr = self._printed
                self._printed.capturing = True
                sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self._finder)
            yield
        finally:
            self._depth -= 1
            if self._finder in sys.meta_path and outermost:
                sys.meta_path.remove(self._finder)
                self._printed.capturing = False
                # What the code did to its own path and directory holds for its next call.
                self._path, self._argv, self._directory = sys.path[:], sys.argv, os.getcwd()
                sys.path[:], sys.argv, sys.stdout, sys.stderr = outer[:4]
                os.chdir(outer[4])

    @classmethod
    def vacate(cls) -> None:
        """Leave sys.modules as it was before any side ran."""
        resident, cls._resident = cls._resident, None
        if resident is not None:
            resident._modules = {name: sys.modules.pop(name) for name in resident._finder.names if name in sys.modules}
            sys.modules.update(resident._shadowed)

    def _move_in(self) -> None:
        Surroundings.vacate()
        Surroundings._resident = self
        self._shadowed = {name: sys.modules.pop(name) for name in self._names_taken()}
        sys.modules.update(self._modules)
        importlib.machinery.PathFinder.invalidate_caches()

    def _names_taken(self) -> List[str]:
        """The caller's own modules that have the name of something in the side's folders, and would hide it."""
        ours = {os.path.splitext(entry)[0] for root in self._roots for entry in os.listdir(root)}
        ours -= {"__main__", "conftest"}
        return [
            name
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] in ours and owner(getattr(module, "__file__", None) or "<") == "user"
        ]


def last_lines(stream: Any) -> str:
    """The end of a log, from a binary stream."""
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - _PRINTED_BYTES))
    lines = stream.read().decode("utf-8", "replace").splitlines()
    return "\n".join([line for line in lines if line.strip()][-PRINTED_LINES:])
