"""Writing down, as Python statements, the PyTorch calls that onnx2torch's modules make.

Only calls on *live* tensors, those that depend on the inputs' values, are written. Everything else, such as arithmetic
on shapes, is simply computed, and appears as a literal or a weight where a live call uses it.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from portproof.onnx.listing import Listing, Statement, variable

# One pass of a loop: (its number, what it carries) -> (whether to go on, what it carries on, what it adds to stacks).
Body = Callable[[Tensor, list[Tensor]], tuple[Tensor | None, list[Tensor], list[Tensor]]]

_OPERATORS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "pow": "{} ** {}",
    "neg": "-{}",
    "matmul": "{} @ {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "{} == {}",
    "__rsub__": "{1} - {0}",
    "__rdiv__": "{1} / {0}",
}
_READS_VALUES = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_LONGEST_LITERAL = 16


class SourceWriter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.listing = Listing()
        self.layer = ""  # what is being written now
        self._variables: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._stored: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self._depth = 0

    def is_live(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._variables

    def take_input(self, name: str, tensor: Tensor) -> None:
        self.listing.inputs[self._bind(tensor)] = name, tuple(tensor.shape)

    def note_stored(self, tensor: Tensor) -> None:
        """The model's file holds this tensor, so it is a weight even if all its values are equal."""
        self._stored[tensor] = True

    def substitute(self, old: Tensor, new: Tensor) -> None:
        self._variables[new] = self._variables[old]

    def finish(self, outputs: Any) -> None:
        with self.paused():
            self._write(f"return {self._source(outputs)}")

    def paused(self) -> AbstractContextManager[None]:
        """Calls inside the block are not written."""
        return torch._C.DisableTorchFunction()

    def keep_whole(self, module: nn.Module) -> None:
        """Write calls of this stock module as such, and not the functions inside it."""
        forward = module.forward

        def call(*args: Any) -> Any:
            with self.paused():
                result = forward(*args)
                if any(map(self.is_live, tree_leaves(args))):
                    arguments = ", ".join(map(self._source, args))
                    self._assign(result, f"self.{self.listing.attribute(self.layer, module)}({arguments})")
            return result

        module.forward = call  # type: ignore[method-assign]

    def loop(
        self, body: Body, carried: Sequence[Tensor], count: int, go_on: Tensor | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Run `body` at most `count` times, and write it once. Returns what was carried last, and the stacks."""
        layer, statements = self.layer, self.listing.statements
        with self.paused():
            state = [self._held(value) for value in (*carried, *([] if go_on is None else [go_on]))]
        names = [self._variables[value] for value in state]
        opening, step_name = len(statements), variable(next(self._numbers))
        self.listing.hints[step_name] = "step"
        self._write(f"for {step_name} in map(torch.tensor, range({'2**62' if count > 2**30 else count})):")
        self._depth += 1
        if go_on is not None:
            self._write(f"if not {names[-1]}: break")
        rows: list[list[Tensor]] = []
        for number in range(count):
            with self.paused():
                if go_on is not None and not state[-1]:
                    break
            step = torch.tensor(number)
            self._variables[step] = step_name
            going, state, row = body(step, state[: len(carried)])
            state, self.layer = [*state, *([] if going is None or go_on is None else [going])], layer
            rows.append(row)
            with self.paused():
                if number == 0:
                    stacks = [variable(next(self._numbers)) for _ in row]
                    for stack, value in zip(stacks, row, strict=True):
                        self._write(f"{stack}.append({self._source(value)})")
                    self._write(f"{', '.join(names)} = {', '.join(map(self._source, state))}")
                    written = len(statements)
                state = [value.clone() for value in state]
            for name, value in zip(names, state, strict=True):
                self._variables[value] = name
            del statements[written:]
        self._depth -= 1
        if not rows:
            raise NotImplementedError("its loop does not run even once")
        statements[opening:opening] = [Statement("[]", layer, self._depth, stack, held=True) for stack in stacks]
        with self.paused():
            stacked = [torch.stack(column) for column in zip(*rows, strict=True)]
            for stack, value in zip(stacks, stacked, strict=True):
                self._assign(value, f"torch.stack({stack})")
        return state[: len(carried)], stacked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(self.is_live, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        path = resolve_name(func) or f"torch.{func.__name__}"
        name = path.rpartition(".")[2]
        if name in _READS_VALUES:
            raise NotImplementedError("its shape or its control flow depends on the values of the input")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if in_place and not self.is_live(args[0]):
            self._assign(args[0], f"{self._source(args[0])}.clone()", held=True)
        result = func(*args, **kwargs)
        if in_place:
            self._write(self._call(func, path, args, kwargs))
        elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)) and result is not (args or [None])[0]:
            self._assign(result, self._call(func, path, args, kwargs))
        return result

    def _call(self, func: Any, path: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        owner, _, name = path.rpartition(".")
        if name == "__get__":
            return f"{self._source(args[0])}.{owner.rpartition('.')[2]}"
        if name in ("__getitem__", "__setitem__"):
            place = f"{self._source(args[0])}[{self._index(args[1])}]"
            return place if name == "__getitem__" else f"{place} = {self._source(args[2])}"
        if name in _OPERATORS and not kwargs:
            rank = max(arg.dim() for arg in args if self.is_live(arg))
            return _OPERATORS[name].format(
                *(f"({self._source(arg, None if name == 'matmul' else rank)})" for arg in args)
            )
        given = [self._source(arg) for arg in args]
        given += [f"{key}={self._source(value, 0 if key in ('dim', 'value') else None)}"
                  for key, value in kwargs.items() if not _is_default(func, key, value)]  # fmt: skip
        if owner == "torch.Tensor":
            return f"{given[0]}.{name}({', '.join(given[1:])})"
        owner = {"torch.nn.functional": "F", "torch.functional": "torch"}.get(owner, owner)
        return f"{owner}.{name}({', '.join(given)})"

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple | list) and index and not all(isinstance(item, int) for item in index):
            return ", ".join(map(self._index, index))
        if not isinstance(index, slice):
            return self._source(index, 0)
        start, stop, step = (None if part is None else int(part) for part in (index.start, index.stop, index.step))
        stop = None if stop is not None and stop >= 2**31 - 1 else stop
        return f"{start or ''}:{'' if stop is None else stop}{'' if step in (None, 1) else f':{step}'}"

    def _source(self, value: Any, number_up_to_rank: int | None = None) -> str:
        """A one-valued constant is written as a number where that can't change the result's rank."""
        if isinstance(value, Tensor):
            if self.is_live(value):
                return self._variables[value]
            if number_up_to_rank is not None and value.numel() == 1 and value.dim() <= number_up_to_rank:
                return _number(value.flatten()[0].detach().numpy()[()])
            return self._constant(value.detach(), value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self._source(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return "(" + "".join(f"{self._source(item)}, " for item in value) + ")"
        if isinstance(value, torch.device):
            return "device"
        if isinstance(value, float | int | np.generic):
            return _number(value)
        if value is None or value is Ellipsis or isinstance(value, str | torch.dtype):
            return "..." if value is Ellipsis else repr(value)
        raise NotImplementedError(f"a {type(value).__name__} can't be written as source")

    def _constant(self, values: Tensor, original: Tensor) -> str:
        dtype = "" if values.dtype == torch.float32 else f", dtype={values.dtype}"
        is_weight = values.is_floating_point() and (original in self._stored or isinstance(original, nn.Parameter))
        if values.dim() == 0:
            return f"torch.tensor({_number(values.numpy()[()])}{dtype}, device=device)"
        if not (is_weight and values.numel() > 1) and values.unique().numel() <= 1:
            fill = _number(values.flatten()[0].numpy()[()]) if values.numel() else "0"
            return f"torch.full({tuple(values.shape)}, {fill}{dtype}, device=device)"
        if not values.is_floating_point() and values.numel() <= _LONGEST_LITERAL:
            return f"torch.tensor({values.tolist()}{dtype}, device=device)"
        return f"self.{self.listing.attribute(self.layer, original)}"

    def _held(self, value: Tensor) -> Tensor:
        """A copy under a name of its own, which a loop may assign again."""
        copy = value.clone()
        self._assign(copy, self._source(value), held=True)
        return copy

    def _bind(self, tensor: Tensor) -> str:
        self._variables[tensor] = name = variable(next(self._numbers))
        return name

    def _assign(self, result: Any, expression: str, held: bool = False) -> None:
        for tensor in tree_leaves(result):
            self._bind(tensor)
        self.listing.statements.append(Statement(expression, self.layer, self._depth, self._source(result), held))

    def _write(self, line: str) -> None:
        self.listing.statements.append(Statement(line, self.layer, self._depth))


def _number(value: Any) -> str:
    if isinstance(value, float | np.floating) and not math.isfinite(value):
        return f"float('{value}')"
    return str(value)  # NumPy gives the shortest text that is the same float32


def _is_default(func: Any, key: str, value: Any) -> bool:
    try:
        default = inspect.signature(func).parameters[key].default
    except (ValueError, TypeError, KeyError):
        return False
    return type(default) is type(value) and not isinstance(value, Tensor) and default == value
