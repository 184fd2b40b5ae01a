"""Research code imports packages that it never uses. One that is absent gets a stub, which fails when used.

Stubs never enter sys.modules, so libraries still find the package missing.
"""

import ast
import builtins
import contextlib
import sys
from types import FrameType, SimpleNamespace
from typing import Any, Iterator, List, Optional, Set

from portproof_shared.ownership import owner

_ESSENTIAL = ("tensorflow", "keras", "tf_keras", "torch", "numpy")
_ONLY_DRAW = ("matplotlib", "seaborn")  # so that matplotlib.use("Agg") may be called
_USES = (
    "bool",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "len",
    "iter",
    "getitem",
    "int",
    "float",
    "index",
    "enter",
    "fspath",
)


class _StandIn(type):
    """A class, so that code which is never run may inherit from it."""

    _problem: Any = None
    __hash__ = type.__hash__

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _stub(cls.__name__ + "." + name, cls._problem)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls if cls.__name__.startswith(_ONLY_DRAW) else _fail(cls)


def _fail(stub: Any, *_: Any) -> Any:
    raise ImportError("{} is needed here, but: {}".format(stub.__name__, stub._problem))


for _use in _USES:
    setattr(_StandIn, "__{}__".format(_use), _fail)


def _stub(name: str, problem: str) -> Any:
    return _StandIn(name, (), {"_problem": problem})


@contextlib.contextmanager
def allowed(absent: Set[str], own_file: Optional[str]) -> Iterator[None]:
    """Meanwhile the imports at the top of the user's files may get stubs. `absent` collects for what.

    `own_file` was written for portproof, so its imports are meant.
    """
    real_import = builtins.__import__

    def forgiving_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        at_top = globals is not None and globals is locals
        if level or not at_top or name.partition(".")[0] in _ESSENTIAL or "*" in (fromlist or ()):
            return real_import(name, globals, locals, fromlist, level)
        frame = sys._getframe(1)
        if owner(frame.f_code.co_filename) != "user" or frame.f_code.co_filename == own_file:
            return real_import(name, globals, locals, fromlist, level)
        try:
            module = real_import(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            package = name.partition(".")[0]
            # A package that is there in part is of another version, which no stub mends.
            if error.name != package or _is_guarded(frame):
                raise
            absent.add(package)
            return _stub(name if fromlist else package, str(error))
        gone = _removed(module, fromlist)
        if not gone or _is_guarded(frame):
            return module
        absent.update(name + "." + member for member in gone)
        problem = "this version of {} no longer has it".format(name)
        members = {member: getattr(module, member) for member in fromlist if member not in gone}
        return SimpleNamespace(**members, **{member: _stub(name + "." + member, problem) for member in gone})

    builtins.__import__ = forgiving_import
    try:
        yield
    finally:
        builtins.__import__ = real_import


def remarks(label: str, absent: Set[str]) -> List[str]:
    if not absent:
        return []
    return ["{} imports what is not installed, and ran without it: {}.".format(label, ", ".join(sorted(absent)))]


def _removed(module: Any, members: Any) -> List[str]:
    """What `from scipy.misc import imread` asks of an installed library in vain."""
    if owner(getattr(module, "__file__", None) or "<") != "library":
        return []
    return [member for member in members or () if not hasattr(module, member)]


def _is_guarded(frame: Optional[FrameType]) -> bool:
    """Whether the user's code is ready for the import to fail, and so means to do something else then."""
    while frame is not None and not (owner(frame.f_code.co_filename) == "ours" and frame.f_code.co_name == "load"):
        if owner(frame.f_code.co_filename) == "user":
            try:
                with open(frame.f_code.co_filename, "rb") as source:
                    tree = ast.parse(source.read())
            except OSError:
                return True
            blocks = [node for node in ast.walk(tree) if isinstance(node, (ast.Try, ast.With))]
            inside = (node for block in blocks for statement in block.body for node in ast.walk(statement))
            if any(getattr(node, "lineno", None) == frame.f_lineno for node in inside):
                return True
        frame = frame.f_back
    return False
