"""The state that a function can reach: its globals, its closures, and whatever those and its arguments hold."""

import collections
import functools
import itertools
import sys
import types
from typing import Any, Callable, Dict, Iterator, List, Sequence, Set, Tuple

from portproof_shared.ownership import owner

_DEEPEST = 24
_LONGEST = 5000  # a longer list or dict is data
_ABSENT = object()


class Slot:
    """Where one value is kept: an item of a dict or a list, or a closure's variable."""

    def __init__(self, holder: Any, key: Any) -> None:
        self._holder, self._key = holder, key

    def get(self) -> Any:
        return self._holder.cell_contents if self._key is _ABSENT else self._holder[self._key]

    def set(self, value: Any) -> None:
        if self._key is not _ABSENT:
            self._holder[self._key] = value
        elif sys.version_info >= (3, 7):
            self._holder.cell_contents = value

    @property
    def number(self) -> float:
        value = self.get()
        return float(repr(value)[6:-1].partition(",")[0]) if isinstance(value, itertools.count) else value

    @number.setter
    def number(self, value: float) -> None:
        kind = type(self.get())
        self.set(kind(value if kind is float else round(float(value))))


class Reachable:
    """`is_tensor` knows the framework's arrays. `is_plain` says whose attributes may be put back wholesale."""

    def __init__(
        self, roots: Sequence[Any], is_tensor: Callable[[Any], bool], is_plain: Callable[[Any], bool] = lambda _: True
    ) -> None:
        self.tensors: Dict[str, Any] = collections.OrderedDict()  # by a path that is the same in the next walk
        self.numbers: Dict[str, Slot] = collections.OrderedDict()
        self.names: Set[str] = set()  # that the user's code spells
        self.constants: List[float] = []  # in the user's code
        self._is_tensor, self._is_plain = is_tensor, is_plain
        self._containers: List[Tuple[Any, Any]] = []
        self._values: List[Tuple[Slot, Any]] = []
        self._seen: Dict[int, Any] = {}
        queue = collections.deque((str(index), root, 0, True) for index, root in enumerate(roots))
        while queue:
            path, thing, depth, plain = queue.popleft()
            if id(thing) in self._seen or depth > _DEEPEST:
                continue
            self._seen[id(thing)] = thing
            if is_tensor(thing):
                self.tensors[path] = thing
                continue
            for key, slot, inner_plain in self._members(thing, plain):
                inner, value = "{}/{}".format(path, key), slot.get()
                if type(value) in (int, float, itertools.count):
                    self.numbers[inner] = slot
                elif value is not None and not isinstance(value, (str, bytes, bool)):
                    queue.append((inner, value, depth + 1, inner_plain))
        self._counts = [(slot, slot.number) for slot in self.numbers.values() if type(slot.get()) is itertools.count]

    def restore(self) -> None:
        """Put every container and variable back as it was. The contents of tensors are the caller's."""
        for container, then in self._containers:
            if isinstance(container, list):
                container[:] = then
            elif len(container) != len(then) or any(container.get(key, _ABSENT) is not then[key] for key in then):
                container.clear()
                container.update(then)
        for slot, value in self._values:
            slot.set(value)
        for slot, number in self._counts:
            slot.number = number

    def _members(self, thing: Any, plain: bool) -> Iterator[Tuple[Any, Slot, bool]]:
        if isinstance(thing, (dict, list, tuple)):
            if len(thing) <= _LONGEST:
                yield from self._items(thing, plain and type(thing).__module__ in ("builtins", "collections"))
        elif isinstance(thing, types.FunctionType):
            yield from self._of_function(thing)
        elif isinstance(thing, types.MethodType):
            yield from self._items((thing.__func__, thing.__self__), plain)
        elif isinstance(thing, functools.partial):
            yield from self._items((thing.func, thing.args, thing.keywords), plain)
        elif isinstance(thing, type):
            if _whose(thing) == "user":
                methods = [item for name, item in vars(thing).items() if name not in ("__init__", "build")]
                yield from self._items(tuple(filter(callable, methods)) + thing.__bases__, False)
        elif isinstance(thing, types.ModuleType):
            if owner(getattr(thing, "__file__", None) or "<") == "user":
                yield from self._variables(vars(thing), list(vars(thing)))
        elif _whose(type(thing)) in ("user", "library") or type(thing).__name__ in ("SimpleNamespace", "Namespace"):
            attributes, plain = getattr(thing, "__dict__", {}), self._is_plain(thing)
            yield "class", Slot([type(thing)], 0), False
            for key, slot, _ in self._items(attributes, plain):
                if not plain and type(slot.get()) in (int, float) and not str(key).startswith("_"):
                    self._values.append((slot, slot.get()))
                yield key, slot, plain

    def _items(self, container: Any, plain: bool) -> Iterator[Tuple[Any, Slot, bool]]:
        is_mapping = hasattr(container, "keys")
        if isinstance(container, tuple):
            container = list(container)
        elif plain:
            self._containers.append((container, dict(container) if is_mapping else list(container)))
        for key in list(container) if is_mapping else range(len(container)):
            yield key if isinstance(key, (str, int)) else id(key), Slot(container, key), plain

    def _variables(self, table: Dict[str, Any], names: Sequence[str]) -> Iterator[Tuple[Any, Slot, bool]]:
        for name in names:
            if name in table and not name.startswith("__"):
                self._values.append((Slot(table, name), table[name]))
                yield name, Slot(table, name), True

    def _of_function(self, function: Any) -> Iterator[Tuple[Any, Slot, bool]]:
        if hasattr(function, "__wrapped__"):
            yield "wrapped", Slot(vars(function), "__wrapped__"), True
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            try:
                self._values.append((Slot(cell, _ABSENT), cell.cell_contents))
            except ValueError:  # not assigned yet
                continue
            yield name, Slot(cell, _ABSENT), True
        if owner(function.__code__.co_filename) == "user":
            codes = list(codes_in(function.__code__))
            names = [name for code in codes for name in code.co_names]
            constants = [item for code in codes for const in code.co_consts for item in _flat(const)]
            self.names.update(names)
            self.constants += [item for item in constants if type(item) in (int, float)]
            yield "defaults", Slot([function.__defaults__], 0), True
            yield from self._variables(function.__globals__, list(collections.OrderedDict.fromkeys(names)))

    def marks(self) -> List[int]:
        """The counts at which something may happen: the whole numbers in the code and in what it refers to."""
        found = self.constants + [slot.number for slot in self.numbers.values()]
        found += [key for container, _ in self._containers if isinstance(container, dict) for key in container]
        whole = [int(item) for item in found if type(item) in (int, float) and 2 <= item <= 1e8 and item == int(item)]
        return list(collections.OrderedDict.fromkeys(whole))


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def _flat(constant: Any) -> Sequence[Any]:
    return list(constant) if isinstance(constant, (tuple, frozenset)) else [constant]


def _whose(cls: type) -> str:
    """A class from a notebook, or from a side whose modules are set aside, has no file to ask."""
    module = sys.modules.get(cls.__module__)
    if module is None or cls.__module__ == "__main__":
        return "user"
    return owner(getattr(module, "__file__", None) or "<")
