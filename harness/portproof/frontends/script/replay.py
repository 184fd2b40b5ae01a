"""Running part of a PyTorch script's step again, on another batch. Its modules are really called."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from portproof.errors import UserError
from portproof.frontends.script import calls
from portproof.frontends.script.calls import Key, ModuleCall
from portproof.observe.events.tensors import tensors_in
from portproof_shared.scripts import flow
from portproof_shared.scripts.flow import Op, Value
from portproof_shared.scripts.frames import called_from, user_frames
from portproof_shared.scripts.replay import upstream

_MAKERS = ["arange", "empty", "expand", "full", "new_full", "new_ones", "new_zeros", "ones", "rand", "randn", "zeros"]


@dataclass(frozen=True)
class Manner:
    as_trained: bool = True  # each module is put in the mode that the script had it in
    frozen: frozenset[int] = frozenset()  # the parameters, by id, that no gradient is to reach
    as_recorded: bool = False  # with the random numbers and the buffers that the script itself had


class ScriptReplay:
    def __init__(self, given: Mapping[Value, torch.Tensor], manner: Manner = Manner()) -> None:
        self._given, self._manner = given, manner
        self._stops = set(given) | upstream(given)
        self._known: dict[Value, torch.Tensor] = dict(given)
        self._made: dict[Op, Sequence[torch.Tensor]] = {}
        self._results: dict[ModuleCall, list[torch.Tensor]] = {}
        self._inside: dict[ModuleCall, list[Op]] = defaultdict(list)
        self._sizes = next(((value.shape[0] or 0, len(tensor)) for value, tensor in given.items()), (0, 0))
        # What the batch's other sizes have become, where the two sides' first batches are padded to other lengths.
        pairs = [(value.shape, tensor.shape) for value, tensor in given.items() if len(value.shape) == tensor.dim()]
        self._lengths = {
            then: now for old, new in pairs for then, now in zip(old[1:], new[1:], strict=True) if then != now
        }
        self._wanted: set[Op | None] = set()
        self._roots: Sequence[Value] = ()

    def run(self, roots: Sequence[Value], also: Iterable[Op] = ()) -> list[torch.Tensor]:
        needed = dict.fromkeys(flow.ancestry(roots, self._stops, also))
        # A module needs all its arguments, whether or not the roots depend on them.
        while more := [
            op
            for call in {op.recipe.call for op in needed} - {None}
            for op in flow.ancestry(call.reads, self._stops)
            if op not in needed
        ]:
            needed |= dict.fromkeys(more)
        ops = sorted(needed, key=lambda op: op.serial)
        self._roots = roots
        self._wanted = {value.op for value in roots}
        for op in ops:
            self._inside[op.recipe.call].append(op)
            reads = [*op.reads, *(op.recipe.call.reads if op.recipe.call else ())]
            self._wanted |= {each.op for each in reads if each.op and each.op.recipe.call is not op.recipe.call}
        for op in ops:
            if op.recipe.call is None:
                self._made[op] = self._operation(op)
            elif op.recipe.call not in self._results:
                self._results[op.recipe.call] = self._call(op.recipe.call)
        return [self._tensor(root) for root in roots]

    def _tensor(self, value: Value) -> torch.Tensor:
        if value not in self._known:
            self._known[value] = (
                self._recorded(value) if value.op is None or value in self._stops else self._result(value, value.op)
            )
        return self._known[value]

    def _recorded(self, value: Value) -> torch.Tensor:
        tensor, (then, now) = value.content, self._sizes
        if value.held:
            return tensor.detach() if id(tensor) in self._manner.frozen else tensor
        return tensor[torch.arange(now) % then] if value in self._stops and len(tensor) == then != now else tensor

    def _result(self, value: Value, op: Op) -> torch.Tensor:
        call = op.recipe.call
        position = call.returned.get((op.serial, value.index)) if call else None
        # In another mode a module may return other things, so a root is found where it is made.
        if position is not None and not (op in self._made and value in self._roots):
            return self._results[call][position]
        if op not in self._made:
            raise UserError(
                f"In this mode the port's {type(call.target).__name__} does not compute what its loss reads."
            )
        return self._made[op][value.index]

    def _operation(self, op: Op) -> list[torch.Tensor]:
        recipe, name = op.recipe, calls.name_of(op.recipe.function)
        tensors = [self._tensor(value) for value in op.reads]
        if calls.is_in_place(name) and op.reads and not op.reads[0].held and not op.reads[0].active:
            tensors[0] = tensors[0].clone()
        args, kwargs = calls.filled(recipe.arguments, tensors)
        if name in ("view", "reshape") and recipe.shape is not None and tensors[0].shape != op.reads[0].shape:
            args, kwargs = (tensors[0], self._reshaped(op, tensors[0].shape)), {}
        elif name in _MAKERS and not any(value.held for value in op.reads):
            args = calls.mapped(args, lambda item: self._lengths.get(item, item) if type(item) is int else item)
            args = _resized(args, *self._sizes)
        if recipe.generator is not None and self._manner.as_recorded:
            torch.set_rng_state(recipe.generator)
        with torch.set_grad_enabled(recipe.with_gradient):
            result = called_from(recipe.frames, functools.partial(recipe.function, *args, **kwargs))
        return list(tensors_in(args[0] if calls.is_in_place(name) else result))

    def _reshaped(self, op: Op, now: Sequence[int]) -> list[int]:
        """The script worked its sizes out from another batch. An axis that ended with one of the input's still does."""
        then: Any = op.reads[0].shape
        ends = dict(
            zip(itertools.accumulate(then, operator.mul), itertools.accumulate(now, operator.mul), strict=False)
        )
        sizes: list[int] = []
        for size, end in zip(op.recipe.shape, itertools.accumulate(op.recipe.shape, operator.mul), strict=True):
            guess = self._sizes[1] if not sizes and size == self._sizes[0] else size
            sizes.append(ends[end] // math.prod(sizes) if end in ends and size > 1 else guess)
        return sizes

    def _call(self, call: ModuleCall) -> list[torch.Tensor]:
        args, kwargs = calls.filled(call.arguments, [self._tensor(value) for value in call.reads])
        ops = self._inside[call]
        swaps = {
            op.recipe.key: given
            for op in ops
            if (
                given := {
                    at: self._given[value]
                    for at, value in enumerate(op.reads)
                    if value in self._given and value not in call.reads
                }
            )
        }
        inside = _Inside(swaps, {op.recipe.key: op for op in ops if op in self._wanted}, self._manner.frozen)
        function = call.target if isinstance(call.target, nn.Module) else call.target.apply
        with self._as_it_was(call), torch.set_grad_enabled(call.with_gradient), inside:
            result = called_from(call.frames, functools.partial(function, *args, **kwargs))
        if swaps and not inside.swapped:
            raise UserError(f"In this mode the port's {type(call.target).__name__} takes its batch by another way.")
        self._made |= inside.made
        return list(tensors_in(result))

    @contextlib.contextmanager
    def _as_it_was(self, call: ModuleCall) -> Iterator[None]:
        before = [(module, module.training) for module, _ in call.modes]
        # A module without weights is no part of the port's model, so nothing else switches its mode.
        is_loose = bool(call.modes) and not call.target.state_dict()
        for module, training in call.modes if self._manner.as_trained or is_loose else ():
            module.training = training and self._manner.as_trained
        if self._manner.as_recorded:
            torch.set_rng_state(call.generator)
            for buffer, held in call.buffers:
                buffer.data.copy_(held)
        try:
            yield
        finally:
            for module, training in before:
                module.training = training


class _Inside(TorchFunctionMode):
    """Within one module's call: puts the batch in where the model begins, and takes results out where it ends."""

    def __init__(
        self, swaps: Mapping[Key, Mapping[int, torch.Tensor]], wanted: Mapping[Key, Op], frozen: frozenset[int]
    ) -> None:
        super().__init__()
        self.made: dict[Op, list[torch.Tensor]] = {}
        self.swapped = False
        self._swaps, self._wanted, self._frozen = swaps, wanted, frozen
        self._names = {key[0] for key in (*swaps, *wanted) if key}
        self._counts: Counter[Any] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.name_of(func), kwargs or {}
        key: Any = calls.key_of(name, user_frames(), self._counts) if name in self._names else None
        if key in self._swaps or (self._frozen and name not in ("size", "shape", "dim", "dtype", "device")):
            arguments, tensors = calls.hollowed((args, kwargs))
            swaps = self._swaps.get(key, {})
            tensors = [
                swaps.get(at, each.detach() if id(each) in self._frozen else each) for at, each in enumerate(tensors)
            ]
            args, kwargs = calls.filled(arguments, tensors)
            self.swapped |= bool(swaps)
        result = func(*args, **kwargs)
        if key is not None and key in self._wanted:
            # An activation in place may follow.
            self.made[self._wanted[key]] = [each.clone() for each in tensors_in(result)]
        return result


def _resized(args: Sequence[Any], then: int, now: int) -> list[Any]:
    """The first size, where the script took it from a batch of another length."""
    args = list(args)
    for at, item in enumerate(args):
        if isinstance(item, int):
            args[at] = now if item == then else item
        elif isinstance(item, tuple | list) and item:
            args[at] = (now if item[0] == then else item[0], *item[1:])
        else:
            continue
        break
    return args
