"""Where each tensor's values came from: every write to its memory, with the line that made it.

Histories hang on storages, so a write through a view or through `.data` is seen like any other, and they
hold no values, so their cost doesn't grow with the size of the model.
"""

from __future__ import annotations

import enum
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from portproof.ir.place import Place
from portproof.observe.events.tensors import checksum, storage_of, tensors_in
from portproof.observe.record.dispatch import QuickDispatchMode, named_arguments, written_arguments
from portproof.observe.record.places import user_places

DEFAULT_INITIALISER = "default initialiser"
_INITIALISERS = torch.nn.init.__file__
_MODULES = os.path.dirname(torch.nn.modules.__file__)
_ALLOCATE = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_OVERWRITE = frozenset({"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"})
_LITERAL_ELEMENTS = 64  # a longer Python list was read from somewhere, not typed


class Provenance(enum.IntEnum):
    """What values are made of. A mixture counts as its highest part."""

    EMPTY = 0  # memory that nothing has written
    CONSTANT = 1
    RANDOM = 2
    ARRAY = 3  # handed to PyTorch from outside: read from a file, or made up with NumPy
    COPIED = 4  # a state dict that this process made itself
    FILE = 5


@dataclass(frozen=True, eq=False)
class Write:
    """One change of a tensor's values."""

    serial: int
    action: str
    places: tuple[Place, ...]
    origin: Provenance  # of the tensor, once written
    replaces: bool  # the new values owe nothing to the old
    previous: Write | None = field(repr=False)
    swept: weakref.ref[torch.nn.Module] | None = None  # the module whose `apply` led here
    source: tuple[Place, ...] = ()  # the lines that made the tensor whose values were copied in

    def history(self) -> list[Write]:
        """This write and those before it, oldest first."""
        writes, write = [self], self.previous
        while write is not None:
            writes.append(write)
            write = write.previous
        return writes[::-1]


@dataclass(eq=False)
class Memory:
    """The state of one storage."""

    last: Write
    read: bool = False
    overwritten: int = 0  # bytes, by writes that each covered only a part
    exposed: int | None = None  # the checksum when NumPy was given this memory
    exposed_at: tuple[Place, ...] = ()


class Writes:
    """The histories of all storages."""

    def __init__(self) -> None:
        self.active = True
        self.in_state_dict = False
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = weakref.WeakKeyDictionary()
        self._serials = itertools.count()

    def next_serial(self) -> int:
        return next(self._serials)

    def memory(self, tensor: torch.Tensor) -> Memory | None:
        storage = storage_of(tensor)
        return None if storage is None else self._memories.get(storage)

    def note(
        self,
        tensor: torch.Tensor,
        action: str,
        origin: Provenance,
        previous: Write | None = None,
        replaces: bool = True,
        source: tuple[Place, ...] = (),
    ) -> None:
        """Record that the line now running wrote to `tensor`."""
        storage = storage_of(tensor)
        if storage is None:
            return
        called, swept = _inspect_stack()
        if self.in_state_dict and replaces:
            called, origin = (
                "load_state_dict",
                Provenance.FILE if origin in (Provenance.ARRAY, Provenance.FILE) else Provenance.COPIED,
            )
        write = Write(self.next_serial(), called or action, user_places(), origin, replaces, previous, swept, source)
        if memory := self._memories.get(storage):
            memory.last = write
        else:
            self._memories[storage] = Memory(write)

    def rebind(self, old: Write | None, new: torch.Tensor) -> None:
        """`new` takes the place of a weight whose last write was `old`, and so carries on its history."""
        memory = self.memory(new)
        origin = self._read(new)
        if (old is not None or self.in_state_dict) and not (memory and old in memory.last.history()):
            self.note(new, "assignment", origin, old)

    def expose(self, tensor: torch.Tensor) -> None:
        """NumPy now shares this memory, and only a checksum will show what it writes there."""
        if (memory := self.memory(tensor)) and memory.exposed is None:
            memory.read = True
            memory.exposed, memory.exposed_at = checksum(_whole(storage_of(tensor))), user_places()

    def settle(self) -> None:
        """Find the writes that went through NumPy."""
        for storage, memory in list(self._memories.items()):
            if memory.exposed is not None and memory.exposed != checksum(_whole(storage)):
                memory.last = Write(self.next_serial(), "NumPy", memory.exposed_at, Provenance.ARRAY, True, memory.last)
            memory.exposed = None

    def observe(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Account for one call of an ATen operation."""
        name = operation.overloadpacket.__name__
        if name == "lift_fresh":
            self.note(result, "array", Provenance.ARRAY)
            return
        if operation.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in operation.tags or name == "set_":
            return
        named = named_arguments(operation, args, kwargs)
        written = [tensor for key in written_arguments(operation) for tensor in tensors_in(named.get(key))]
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        shape_only = name.endswith("_like") or name.startswith("new_")
        replaces = name in _OVERWRITE or is_random or "out" in kwargs
        operands = (args[1:] if replaces and written and "out" not in kwargs else args, *_without_out(kwargs))
        sources = [] if shape_only else list(tensors_in(operands))
        if name == "copy_" and storage_of(args[0]) is storage_of(args[1]):
            return  # a model given its own state dict has loaded nothing
        origin = max((self._read(source) for source in sources), default=Provenance.CONSTANT)
        origin = Provenance.EMPTY if name in _ALLOCATE else max(origin, Provenance.RANDOM) if is_random else origin
        copied = self.memory(args[1]) if name == "copy_" else None
        for tensor in written:
            self._write(tensor, name, origin, replaces, copied.last.places if copied else ())
        if not written:
            for tensor in tensors_in(result):
                parent = self._parent(tensor, sources, origin)
                self.note(tensor, name, origin, parent, replaces=parent is None and not self.in_state_dict)

    def _read(self, tensor: torch.Tensor) -> Provenance:
        memory = self.memory(tensor)
        if memory is None:
            return Provenance.ARRAY
        memory.read = True
        return memory.last.origin

    def _parent(self, tensor: torch.Tensor, sources: list[torch.Tensor], origin: Provenance) -> Write | None:
        """The history that a cast, copy or rescaling carries on."""
        for source in sources:
            memory = self.memory(source)
            if memory and memory.last.origin == origin and source.numel() == tensor.numel():
                return memory.last
        return None

    def _write(
        self, tensor: torch.Tensor, action: str, origin: Provenance, replaces: bool, source: tuple[Place, ...]
    ) -> None:
        memory, storage = self.memory(tensor), storage_of(tensor)
        if memory is None or storage is None:
            if replaces:
                self.note(tensor, action, origin)
            return
        memory.exposed = None
        if replaces and origin < memory.last.origin:
            # Zeroing one row leaves a loaded tensor loaded; initialising each of its chunks doesn't.
            memory.overwritten += tensor.numel() * tensor.element_size()
            replaces = memory.overwritten >= storage.nbytes()
        if replaces:
            memory.overwritten = 0
        else:
            origin = max(origin, memory.last.origin)
        self.note(tensor, action, origin, memory.last, replaces, source)


class WriteMode(QuickDispatchMode):
    """Shows `Writes` every operation."""

    supports_higher_order_operators = True

    def __init__(self, writes: Writes) -> None:
        super().__init__()
        self._writes = writes

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._writes.active and isinstance(func, torch._ops.OpOverload):
            with torch._C.DisableTorchFunction():
                self._writes.observe(func, args, kwargs, result)
        return result


class RebindMode(TorchFunctionMode):
    """Shows `Writes` what is no operation: `p.data = x`, `p.numpy()`, and whether an array was a literal."""

    def __init__(self, writes: Writes) -> None:
        super().__init__()
        self._writes = writes

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        writes = self._writes
        name = getattr(func, "__name__", "") if writes.active else ""
        if name == "__set__" and func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            old = writes.memory(args[0])
            writes.rebind(old.last if old else None, args[1])
        result = func(*args, **(kwargs or {}))
        if name in ("numpy", "__array__"):
            writes.expose(args[0])
        elif name in ("tensor", "as_tensor") and args and _is_literal(args[0]) and result.numel() <= _LITERAL_ELEMENTS:
            writes.note(result, "constant", Provenance.CONSTANT)
        return result


def _is_literal(data: Any) -> bool:
    return type(data) in (bool, int, float) or (type(data) in (list, tuple) and all(map(_is_literal, data)))


def _whole(storage: Any) -> torch.Tensor:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _without_out(kwargs: dict[str, Any]) -> Iterator[Any]:
    return (value for key, value in kwargs.items() if key != "out")


def _inspect_stack() -> tuple[str, weakref.ref[torch.nn.Module] | None]:
    """What the user called to make this write, if it has a better name than the operation; and any `apply`."""
    called, swept = "", None
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if file == _INITIALISERS:
            called = f"nn.init.{function}"
        elif function == "deepcopy":
            called = "copy.deepcopy"
        elif file.startswith(_MODULES):
            if function == "apply":
                swept = weakref.ref(frame.f_locals["self"])
            elif function == "__init__" and called != "copy.deepcopy":
                called = DEFAULT_INITIALISER
            elif function.endswith("reset_parameters"):
                called = "reset_parameters"
        frame = frame.f_back
    return called, swept
