"""The places where a PyTorch side can keep something from one call to the next."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from portproof.ir.place import Place
from portproof_shared.ownership import owner

ABSENT = object()
_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers"}
_PLAIN = (torch.Tensor, np.ndarray, int, float, complex, list, tuple, type(None))


@dataclass(frozen=True)
class Attribute:
    module: str  # the path of the module that holds it; "" for the model, and for a global variable
    name: str
    kind: str  # "buffer", "attribute" or "global variable"
    holder: type = field(compare=False)
    store: MutableMapping[str, Any] = field(compare=False, repr=False)
    store_id: int = 0

    def write(self, value: Any) -> None:
        live = self.store.get(self.name)
        if value is ABSENT:
            self.store.pop(self.name, None)
        elif isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor) and self.kind == "buffer":
            live.data = value.clone()  # the program knows a buffer by its identity
        else:
            self.store[self.name] = _copied(value)


Snapshot = dict[Attribute, Any]


def snapshot(model: nn.Module, variables: MutableMapping[str, Any] | None = None) -> Snapshot:
    """A copy of every buffer and plain attribute of the model, and of these global variables."""
    slots = [slot for path, module in model.named_modules() for slot in _slots(path, module, vars(module), depth=2)]
    for name, value in (variables or {}).items():
        if variables is not None and isinstance(value, (*_PLAIN, dict)) and not name.startswith("__"):
            slots.append(Attribute("", name, "global variable", object, variables, id(variables)))
    return {slot: _copied(slot.store[slot.name]) for slot in slots}


def _slots(
    path: str, holder: object, store: dict[str, Any], depth: int, kind: str = "attribute"
) -> Iterator[Attribute]:
    for name, value in store.items():
        if name in _INTERNALS or isinstance(value, nn.Module | nn.Parameter):
            continue
        # SpikingJelly keeps its neurons' state in `_memories`, and serves it as attributes.
        if name in ("_buffers", "_memories") and isinstance(value, dict):
            yield from _slots(path, holder, value, depth, "buffer" if name == "_buffers" else kind)
        elif isinstance(value, (*_PLAIN, dict)):
            yield Attribute(path, name, kind, type(holder), store, id(store))
        elif depth and hasattr(value, "__dict__") and not callable(value) and users_file(type(value)):
            yield from _slots(f"{path}.{name}".lstrip("."), value, vars(value), depth - 1)


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
        return value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


def _equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.shape == second.shape and torch.equal(first.to_dense(), second.to_dense())
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and _equal(list(first.values()), list(second.values()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return isinstance(first, int | float | str) and isinstance(second, int | float | str) and first == second


def changed(before: Snapshot, after: Snapshot) -> list[Attribute]:
    return [slot for slot in {**before, **after} if not _equal(before.get(slot, ABSENT), after.get(slot, ABSENT))]


def restore(slots: list[Attribute], values: Snapshot) -> None:
    for slot in slots:
        slot.write(values.get(slot, ABSENT))


def shown(value: Any) -> str:
    value = value.to_dense() if isinstance(value, torch.Tensor) else value
    if isinstance(value, torch.Tensor) and value.numel() and bool((value == value.flatten()[0]).all()):
        value = value.flatten()[0].item()
    if isinstance(value, int | float):
        return f"{value:.6g}"
    return "unset" if value is ABSENT else "None" if value is None else "other values"


def users_file(cls: type) -> str | None:
    codes = (getattr(inspect.unwrap(item), "__code__", None) for item in vars(cls).values() if inspect.isfunction(item))
    return next((code.co_filename for code in codes if code and owner(code.co_filename) == "user"), None)


def assignments(slot: Attribute, port_file: str) -> list[tuple[str, Place]]:
    """The user's lines that write to a slot, each with its function's name; those in the holder's class first."""
    classes = {cls.__name__: file for cls in slot.holder.__mro__ if (file := users_file(cls))}
    found = []
    for file in dict.fromkeys([*classes.values(), port_file]):
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except SyntaxError:
            continue
        for function, in_class, node in _scoped(tree, "", None):
            if _writes(node, slot) and (in_class in classes or not _through_self(node)):
                found.append((in_class not in classes, function, Place(file, getattr(node, "lineno", 1))))
    return [(function, place) for _, function, place in sorted(found, key=lambda item: item[0])]


def _scoped(node: ast.AST, function: str, in_class: str | None) -> Iterator[tuple[str, str | None, ast.AST]]:
    for child in ast.iter_child_nodes(node):
        yield function, in_class, child
        inner = child.name if isinstance(child, ast.FunctionDef) else function
        yield from _scoped(child, inner, child.name if isinstance(child, ast.ClassDef) else in_class)


def _through_self(node: ast.AST) -> bool:
    """`self.x` in another class is another x; `self.cell.x` may be this one."""
    return ast.unparse(node).startswith("self.") and ast.unparse(node).partition("(")[0].count(".") == 1


def _writes(node: ast.AST, slot: Attribute) -> bool:
    def is_slot(target: ast.AST) -> bool:
        if isinstance(target, ast.Subscript) or (isinstance(target, ast.Attribute) and target.attr == "data"):
            return is_slot(target.value)
        return getattr(target, "id" if slot.kind == "global variable" else "attr", None) == slot.name

    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        method = node.func.attr
        if method.startswith("register_"):
            return bool(node.args) and getattr(node.args[0], "value", None) == slot.name
        return (method.endswith("_") or method in ("append", "clear", "update")) and is_slot(node.func.value)
    return isinstance(getattr(node, "ctx", None), ast.Store) and is_slot(node)
