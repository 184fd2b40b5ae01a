"""Following each tensor of a running PyTorch script."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from portproof.frontends.script import calls
from portproof.frontends.script.calls import ModuleCall, Recipe
from portproof.observe.events.tensors import tensors_in
from portproof_shared.scripts import flow
from portproof_shared.scripts.flow import Op, Value
from portproof_shared.scripts.frames import user_frames
from portproof_shared.scripts.watch import Watch, sum_of

FIRST_STEPS = 16  # in which each call's buffers are kept, so that a replay can be held to the real result


class Dataflow(Watch):
    def __init__(self, steps: int | None, progress: Callable[[int], None]) -> None:
        super().__init__(steps, progress)
        self.buffers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each with what it held before its first use
        self.lost: set[Value] = set()  # results of calls that could not be seen
        self._values: Any = WeakIdKeyDictionary()
        self._call: ModuleCall | None = None
        self._paused = False
        self._thread = threading.get_ident()

    def on_write(self, op: Op, written: list[torch.Tensor]) -> None:
        """A call outside any module has made, or changed, tensors that depend on weights and on no batch."""

    def on_backward(self, roots: list[torch.Tensor]) -> None: ...

    def on_branch(self, value: Value) -> None:
        """Python has tested a tensor."""

    @property
    def is_watching(self) -> bool:
        return not self._paused and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def array(self, value: Value) -> np.ndarray:
        with self.paused():
            tensor = value.content
            return (tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor).numpy()

    def numbers(self, value: Value) -> Any:
        return self.array(value)

    def settings(self, op: Op) -> list[float]:
        found: list[float] = []
        if op.kind != flow.PRODUCT:  # a batch norm's momentum may follow its count
            calls.mapped(op.recipe.arguments, lambda item: found.append(item) if isinstance(item, float) else None)
        return found

    def value(self, tensor: torch.Tensor) -> Value:
        known = self._values.get(tensor)
        if known is not None and not self.is_stale(known):
            return known
        with torch._C.DisableTorchFunction():
            if isinstance(tensor, nn.Parameter) or id(tensor) in self.buffers:
                value = self.weight(*calls.described(tensor), tensor, isinstance(tensor, nn.Parameter))  # type: ignore[arg-type]
            else:
                value = Value(*calls.described(tensor))
                value.content, value.carried = tensor.detach(), known is not None
                self.lost |= {value} if known is None and tensor.grad_fn is not None else set()
        self._values[tensor] = value
        return value

    def alias(self, tensor: torch.Tensor, value: Value) -> None:
        self._values[tensor] = value

    def following(self) -> TorchFunctionMode:
        return _Following(self._see)

    def _see(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = calls.name_of(function)
        if not self.is_watching or name in ("shape", "size", "dim", "dtype", "device", "requires_grad", "ndim"):
            return function(*args, **kwargs)
        if name == "backward":
            self.on_backward(list(tensors_in(args[0])))
            with self.paused():
                return function(*args, **kwargs)
        arguments, tensors = calls.hollowed((args, kwargs))
        if any(map(is_lazy, tensors)):
            return function(*args, **kwargs)
        reads, kind, call = [self.value(tensor) for tensor in tensors], calls.kind_of(name), self._call
        draws = call is None and (kind == flow.RANDOM or "dropout" in name or "gumbel" in name)
        generator = torch.get_rng_state() if draws else None
        result = function(*args, **kwargs)
        if name == "__bool__":
            self.on_branch(reads[0])
        in_place = calls.is_in_place(name)
        outputs = list(tensors_in(args[0] if in_place and args else result))
        if outputs:
            frames = user_frames()
            key = calls.key_of(name, frames, call.counts) if call else None
            shape = tuple(outputs[0].shape) if name in ("view", "reshape") else None
            recipe = Recipe(function, arguments, frames, torch.is_grad_enabled(), call, key, generator, shape)
            op = self._record(Op(kind, reads, calls.operands_of(name, reads), recipe), outputs, in_place)
            if call is None and not op.active and any(each.weights for each in reads):
                self.on_write(op, outputs)
            elif in_place and not op.active:
                self._forget_whole(outputs[0])
        return result

    def _forget_whole(self, part: torch.Tensor) -> None:
        """Data that is changed through a view, as by cutout, no longer follows from the operations that made it."""
        with torch._C.DisableTorchFunction():
            whole = part._base
        if whole is not None and (known := self._values.get(whole)) is not None and known.is_data and known.op:
            del self._values[whole]

    def _record(self, op: Op, outputs: list[torch.Tensor], in_place: bool = False) -> Op:
        op.training = self._call.training if self._call else None
        op.in_backward = op.recipe.function is torch.autograd.grad
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for tensor, value in zip(outputs, self.add(op, list(map(calls.described, outputs))), strict=True):
                if not value.held and not value.active:
                    value.content = tensor.detach().clone() if in_place else tensor.detach()
                if not isinstance(tensor, nn.Parameter) and id(tensor) not in self.buffers:
                    self._values[tensor] = value
        return op

    def call(self, target: Any, run: Callable[[], Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a module or an autograd.Function."""
        if self._call is not None or not self.is_watching:
            return run()
        modules = list(target.modules()) if isinstance(target, nn.Module) else []
        with self.paused():
            buffers = [each for module in modules for each in module._buffers.values() if each is not None]
            keeps = len(self.order) < FIRST_STEPS
            kept = [
                (each, each.clone())
                for each in buffers
                if not is_lazy(each) and (keeps or id(each) not in self.buffers)
            ]
            for buffer, held in kept:
                if id(buffer) not in self.buffers:
                    self._values.pop(buffer, None)
                    self.buffers[id(buffer)] = buffer, held
            own = [each for module in modules for each in module.parameters(False) if each in self._values]
            self.in_use |= sum_of(self._values[each].weights for each in own)
            arguments, tensors = calls.hollowed((args, kwargs))
            reads = [self.value(tensor) for tensor in tensors]
            modes = [(module, module.training) for module in modules]
            call = self._call = ModuleCall(target, arguments, reads, user_frames(), modes, kept)
        try:
            result = run()
            with self.paused():
                self._note_results(call, list(tensors_in(result)), modules)
        finally:
            self._call = None
        return result

    def _note_results(self, call: ModuleCall, results: list[torch.Tensor], modules: list[nn.Module]) -> None:
        # TorchScript and extensions compute unseen, so their results are taken to depend on all that they hold.
        unseen = [each for each in results if each not in self._values]
        if unseen:
            reads = call.reads + [self.value(each) for each in (modules[0].parameters() if modules else ())]
            self._record(Op(flow.PRODUCT, reads, reads, Recipe(call.target, (), call.frames, True, call)), unseen)
        for position, value in enumerate(map(self.value, results)):
            if value.op is not None:
                call.returned[value.op.serial, value.index] = position


class _Following(TorchFunctionMode):
    def __init__(self, see: Callable[..., Any]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._see(func, args, kwargs or {})
