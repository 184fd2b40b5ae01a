"""Noting all that the reference depends on: modules, files, folder listings and environment variables.

Python's audit hooks miss whatever C code opens, and Python 3.7 has none, so the functions that hand a path
to C code are watched too.
"""

import builtins
import functools
import glob
import importlib.machinery
import io
import os
import sys
import tempfile
import time
from types import ModuleType
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Set, Tuple

from portproof_shared import fingerprint
from portproof_shared.ownership import owner
from portproof_shared.surroundings import SourceLoader
from portproof_worker.importing import Wrapper, wrap_imports

_Takers = Dict[str, Tuple[str, ...]]
# By the end of the module's name, since TensorFlow 1.15 lives in tensorflow_core.
_PATH_TAKERS: _Takers = {
    "python.lib.io.file_io": (
        "FileIO.__init__",
        "file_exists",
        "file_exists_v2",
        "get_matching_files",
        "get_matching_files_v2",
    ),
    "python.ops.gen_io_ops": ("read_file", "restore_v2", "matching_files"),
    "python.training.py_checkpoint_reader": ("NewCheckpointReader",),
    "python.pywrap_tensorflow_internal": ("NewCheckpointReader",),
    "h5py._hl.files": ("make_fid",),
    "cv2": ("imread",),
    "safetensors": ("safe_open",),
}
_FOLDER_TAKERS: _Takers = {"python.lib.io.file_io": ("list_directory", "list_directory_v2")}
# Any string that becomes a tensor may be the name of a file that an operation will read.
_STRING_TAKERS: _Takers = {
    "python.framework.tensor_util": ("make_tensor_proto",),
    "python.framework.constant_op": ("convert_to_eager_tensor",),
}
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL


class ReadLog:
    def __init__(self, scratch: str) -> None:
        self.settled = True  # nothing that was read changed during the run
        self._scratch = scratch
        self._started = time.time()
        self._environment = dict(os.environ)
        self._open = True
        self._read: Set[str] = set()
        self._written: Set[str] = set()
        self._listed: Set[str] = set()
        self._variables: Set[str] = set()
        self._digests: Dict[str, Optional[str]] = {}

    def opened(self, path: Any, writing: bool) -> None:
        for name in self._paths(path):
            if not writing:
                self._read.add(name)
            elif name not in self._read:
                self._written.add(name)

    def named(self, path: Any) -> None:
        """A file, the prefix of a checkpoint or a pattern."""
        self._read.update(self._paths(path))

    def perhaps_named(self, value: Any) -> None:
        self._read.update(
            name for name in self._paths(value) if any(map(fingerprint.stamp, (name, name + ".index"))) or "*" in name
        )

    def listed(self, folder: Any) -> None:
        self._listed.update(self._paths(folder))

    def imported(self, name: str, search: Optional[Sequence[str]], missing: bool) -> None:
        """Wherever a module was looked for, one that appears later would be imported in its place."""
        for folder in sys.path if search is None else search:
            if isinstance(folder, str) and owner(os.path.join(os.path.abspath(folder), "")) == "user":
                stem = os.path.join(folder, name.rpartition(".")[2])
                self.named([stem] if missing else [stem + ".py", os.path.join(stem, "__init__.py")])

    def variable(self, name: str) -> None:
        self._variables.add(name)

    def manifest(self, stated: Sequence[str]) -> Dict[str, Any]:
        """All that must be as it is now for the cache to reuse the trace. Ends the noting."""
        self._open = False
        files: Dict[str, List[Any]] = {}
        for path in sorted(self._dependencies() | set(stated)):
            stamp = fingerprint.stamp(path)
            if stamp and self._started <= stamp[-1] / 1e9 <= time.time() and path not in self._written:
                self.settled = False
            self._digests[path] = fingerprint.digest(path)
            files[path] = [stamp, self._digests[path]]
        # Installing or upgrading any package changes the listing of its site-packages.
        folders = self._listed | {entry for entry in sys.path if owner(os.path.join(entry, "")) == "library"}
        return {
            "files": files,
            "listings": {folder: fingerprint.listing(folder) for folder in folders},
            "variables": {name: fingerprint.text_digest(self._environment.get(name)) for name in self._variables},
        }

    def portable(self, folder: str, stated: Sequence[str]) -> Dict[str, Any]:
        """What travels with the port's folder, by its path from there: digests, and what was not found."""
        near = {
            os.path.relpath(path, folder).replace(os.sep, "/"): digest
            for path, digest in self._digests.items()
            if path in stated or (_travels_with(path, folder) and (digest or _is_inside(path, folder)))
        }
        return {
            "files": {name: digest for name, digest in near.items() if digest not in (None, "folder")},
            "absent": [name for name, digest in near.items() if digest is None],
            # Not of the folder itself, which the trace is about to join.
            "listings": {
                os.path.relpath(path, folder).replace(os.sep, "/"): fingerprint.listing(path)
                for path in sorted(self._listed)
                if _is_inside(path, folder)
            },
        }

    def _dependencies(self) -> Set[str]:
        paths = set(self._read)
        for path in self._read:
            if "*" in path or "?" in os.path.basename(path):
                self._listed.update(os.path.dirname(name) for name in [path, *glob.glob(path)])
            elif os.path.isfile(path + ".index"):
                paths.update([path + ".index", *glob.glob(glob.escape(path) + ".data-*")])
        for module in list(sys.modules.values()):
            # Through __dict__, since any other access makes TensorFlow's lazy modules load.
            file = object.__getattribute__(module, "__dict__").get("__file__") if _is_module(module) else None
            if isinstance(file, str) and (file.endswith(".py") or owner(file) == "user"):
                paths.add(os.path.abspath(file))
        temporary = tempfile.gettempdir() + os.sep
        return {
            path
            for path in paths
            if owner(path) in ("user", "library")
            and not path.startswith((*_NOT_FILES, self._scratch))
            and not (path in self._written and path.startswith(temporary))
            and not (path.endswith(".pyc") and "__pycache__" in path)
        }

    def _paths(self, value: Any) -> Iterator[str]:
        if not self._open:
            return
        if getattr(getattr(value, "dtype", None), "kind", "") in ("S", "U", "O"):
            value = value.ravel().tolist()
        several = isinstance(value, (list, tuple)) and value and isinstance(value[0], (str, bytes, os.PathLike))
        for item in value if several else (value,):
            if isinstance(item, (str, bytes, os.PathLike)):
                name = os.fsdecode(item)
                if 0 < len(name) < 4096 and "\0" not in name:
                    yield os.path.abspath(name)


def watch(scratch: str) -> ReadLog:
    """Start noting, for the rest of this process. Call it before TensorFlow is imported."""
    log = ReadLog(scratch)
    if hasattr(sys, "addaudithook"):
        sys.addaudithook(lambda event, args: log.opened(args[0], bool(args[2] & _WRITING)) if event == "open" else None)
    else:
        _spy(os, "open", lambda path, flags, *_, **__: log.opened(path, bool(flags & _WRITING)))
        for module in (builtins, io):
            _spy(module, "open", lambda file, mode="r", *_, **__: log.opened(file, "r" not in mode))
    # Libraries look at many things that change nothing; these count only when the user's code asks.
    _spy(os, "stat", _if_user_asks(log.named))
    for name in ("listdir", "scandir"):
        _spy(os, name, _if_user_asks(log.listed))
    _spy(type(os.environ), "__getitem__", _if_user_asks(log.variable))
    wrap_imports(functools.partial(_spying, log))
    # The first finder hears of every import, and the last of those that fail.
    sys.meta_path.insert(0, _ImportSpy(log, missing=False))
    sys.meta_path.append(_ImportSpy(log, missing=True))
    _load_from_source()
    return log


class _ImportSpy:
    def __init__(self, log: ReadLog, missing: bool) -> None:
        self._log, self._missing = log, missing

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if _user_asks(sys._getframe(1), ("python", "ours")):  # stubs wrap __import__
            self._log.imported(name, path, self._missing)


def _load_from_source() -> None:
    """A file of the user's that is loaded by its path would otherwise be read only as a .pyc, perhaps a stale one."""
    stock: Any = importlib.machinery.SourceFileLoader
    get_code = stock.get_code

    def from_source(loader: Any, name: str) -> Any:
        is_users = owner(os.path.abspath(loader.path)) == "user"
        return SourceLoader(name, loader.path).get_code(name) if is_users else get_code(loader, name)

    stock.get_code = from_source


def _spying(log: ReadLog, module_name: str) -> Optional[Wrapper]:
    """Spies go into a module as soon as it has run, before any other can import names from it."""
    key = module_name.partition(".")[2] if module_name.startswith("tensorflow") else module_name
    tables = ((_PATH_TAKERS, log.named), (_FOLDER_TAKERS, log.listed), (_STRING_TAKERS, log.perhaps_named))
    spies = [(dotted, note) for table, note in tables for dotted in table.get(key, ())]

    def execute_and_spy(module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        execute(module)
        for dotted, note in spies:
            owner_name, _, name = dotted.rpartition(".")
            holder = getattr(module, owner_name, None) if owner_name else module
            if hasattr(holder, name):
                _spy(holder, name, functools.partial(_note_argument, note, int(name == "__init__")))

    return execute_and_spy if spies else None


def _note_argument(note: Callable[[Any], None], position: int, *args: Any, **kwargs: Any) -> None:
    for value in args[position : position + 1] or list(kwargs.values())[:1]:
        note(value)


class _BuiltinSpy:
    """Unlike a function, does not turn into a method when a class keeps it (as pathlib does with os.stat)."""

    def __init__(self, original: Any, note: Callable[..., Any]) -> None:
        self._original, self._note = original, note
        functools.update_wrapper(self, original, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._note(*args, **kwargs)
        return self._original(*args, **kwargs)

    # shutil looks these functions up in os.supports_fd and the like.
    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original


def _spy(holder: Any, name: str, note: Callable[..., Any]) -> None:
    original = getattr(holder, name)

    @functools.wraps(original, updated=("__dict__",) if hasattr(original, "__code__") else ())
    def spy(*args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(holder, name, spy if hasattr(original, "__code__") else _BuiltinSpy(original, note))


def _if_user_asks(note: Callable[[Any], None]) -> Callable[..., None]:
    def noting(*args: Any, **kwargs: Any) -> None:
        if _user_asks(sys._getframe(2)):  # past the spy
            note(args[-1] if args else kwargs.get("path", "."))

    return noting


def _user_asks(frame: Any, past: Tuple[str, ...] = ("python",)) -> bool:
    while frame is not None and owner(frame.f_code.co_filename) in past:
        frame = frame.f_back
    return frame is not None and owner(frame.f_code.co_filename) == "user"


def _is_inside(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(folder, ""))


def _is_module(thing: Any) -> bool:
    return issubclass(type(thing), ModuleType)


def _travels_with(path: str, folder: str) -> bool:
    """Inside the folder, or near it in the same checkout: not a library's, nor under ~/.keras or /etc."""
    if owner(path) != "user" or os.path.splitdrive(path)[0] != os.path.splitdrive(folder)[0]:
        return False
    shared = os.path.commonpath([path, folder])
    hidden = any(part.startswith(".") for part in os.path.relpath(path, shared).split(os.sep))
    return shared == folder or (os.path.dirname(shared) != shared and not hidden)
