"""Loading and calling the user's functions, in either process. Imports no framework."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from types import ModuleType
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Set, Tuple

from portproof_shared import blame, stubs
from portproof_shared.errors import UserError
from portproof_shared.ownership import short_name
from portproof_shared.surroundings import SourceLoader, Surroundings

NAMES = ("build", "forward", "losses", "step", "preprocess", "reset", "map_weights")


class Functions:
    """One side's plain functions: those of NAMES that it defines."""

    def __init__(self, label: str, surroundings: Surroundings, by_position: bool = False) -> None:
        self.label = label  # what messages call this side, such as "port.py"
        self.surroundings = surroundings
        self.by_position = by_position  # port.toml names no inputs, so parameters can't be expected to
        self.table: Dict[str, Callable[..., Any]] = {}
        self.absent: Set[str] = set()  # what it imports in vain, and is given stubs for

    def has(self, name: str) -> bool:
        return name in self.table

    def takes(self, name: str, parameter: str) -> bool:
        return self.has(name) and parameter in inspect.signature(self.table[name]).parameters

    def location(self, name: str) -> Tuple[str, int]:
        """The file and line that define a function."""
        code = getattr(inspect.unwrap(self.table[name]), "__code__", None)
        if code is None or code.co_filename == __file__:
            return os.path.join(self.surroundings.folder, self.label), 1
        return code.co_filename, code.co_firstlineno

    @contextlib.contextmanager
    def running(self, what: str) -> Iterator[None]:
        """Run the user's code: in its surroundings, with its exceptions worded as the user's to mend."""
        with self.surroundings.entered():
            try:
                yield
            except UserError:
                raise
            except (Exception, SystemExit) as error:
                folder, printed = self.surroundings.folder, self.surroundings.printed()
                raise UserError(blame.describe(error, what, folder, printed, self.label)) from error

    def call(
        self, name: str, fixed: Optional[Mapping[str, Any]] = None, batch: Optional[Mapping[str, Any]] = None
    ) -> Any:
        """Call a function with the parameters that it names, out of `fixed` (model, training, ...) and `batch`."""
        args, kwargs = self.arguments(name, fixed or {}, batch or {})
        with self.running("{}() in {}".format(name, self.label)):
            return self.table[name](*args, **kwargs)

    def arguments(
        self, name: str, fixed: Mapping[str, Any], batch: Mapping[str, Any]
    ) -> Tuple[List[Any], Dict[str, Any]]:
        parameters = inspect.signature(self.table[name]).parameters
        offered = dict(batch, **fixed)
        # preprocess(filename) and reset(net) can mean only one thing.
        only_one = not batch and len(fixed) == 1
        rest = [key for key in (fixed if only_one else batch) if key not in parameters]
        args: List[Any] = []
        kwargs: Dict[str, Any] = {}
        for parameter in parameters.values():
            if parameter.kind == parameter.VAR_POSITIONAL:
                args.extend(offered[key] for key in rest)
                rest = []
            elif parameter.kind == parameter.VAR_KEYWORD:
                kwargs.update((key, offered[key]) for key in rest)
            else:
                if parameter.name in offered:
                    value = offered[parameter.name]
                elif parameter.default is not parameter.empty:
                    value = parameter.default
                elif rest and (self.by_position or only_one):
                    value = offered[rest.pop(0)]
                else:
                    raise UserError(self._unknown_parameter(name, parameter.name, list(fixed) + list(batch)))
                if parameter.kind == parameter.KEYWORD_ONLY:
                    kwargs[parameter.name] = value
                else:
                    args.append(value)
        return args, kwargs

    def _unknown_parameter(self, name: str, parameter: str, offered: List[str]) -> str:
        file, line = self.location(name)
        where = "{}:{}".format(short_name(file, self.surroundings.folder), line)
        if not offered:
            return "{}: {}() is called with no arguments, but needs `{}`. Give it a default.".format(
                where, name, parameter
            )
        return (
            "{0}: {1}() asks for `{2}`, but its parameters are filled by name from: {3}. "
            "Rename it, or add [inputs.{2}] or [targets.{2}] to port.toml."
        ).format(where, name, parameter, ", ".join(offered))

    def load(self, source: Mapping[str, Any]) -> None:
        """Import a side. `source` has "file" or "module", and "attribute" if that alone gives the model."""
        file = source.get("file")
        own_file = None if source.get("attribute") else file
        with self.running("Importing " + self.label), stubs.allowed(self.absent, own_file):
            module = self._import_file(file) if file else importlib.import_module(source["module"])
        if source.get("attribute"):
            self.table["build"] = self._builder(module, source)
            return
        # A function that was merely imported counts; a module of that name (`import losses`) does not.
        self.table.update((name, getattr(module, name)) for name in NAMES if callable(getattr(module, name, None)))
        if not self.has("build"):
            raise UserError("{} defines no build(). Add `def build():`, returning the model.".format(self.label))

    def _import_file(self, file: str) -> ModuleType:
        if not os.path.isfile(file):
            raise UserError("There is no file {}.".format(file))
        stem = os.path.splitext(os.path.basename(file))[0]
        name = stem if stem not in sys.modules else "portproof_user_" + stem
        spec = importlib.util.spec_from_file_location(name, file, loader=SourceLoader(name, file))
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        if os.path.dirname(file) not in sys.path:
            sys.path.insert(0, os.path.dirname(file))
        self.surroundings.adopt(module)
        spec.loader.exec_module(module)
        return module

    def _builder(self, module: ModuleType, source: Mapping[str, Any]) -> Callable[[], Any]:
        thing: Any = module
        with self.running("Looking up " + self.label):
            for part in source["attribute"].split("."):
                thing = getattr(thing, part)
        if source.get("arguments") is not None:
            args, kwargs = source["arguments"]
            return lambda: thing(*args, **kwargs)
        return (lambda: thing()) if is_builder(thing) else (lambda: thing)


def is_builder(thing: Any) -> bool:
    """Whether calling `thing` with no arguments makes the model, as against being the model."""
    if inspect.isclass(thing):
        return True
    if not inspect.isroutine(thing) and not hasattr(thing, "keywords"):  # the latter: functools.partial
        return False
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return all(p.default is not p.empty or p.kind in variadic for p in inspect.signature(thing).parameters.values())
