"""Telling the observers what the script does."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from portproof.audit.scene import Batch, Forward, Observer, Scene, TorchCall, graph_behind, node_of, notes
from portproof.ir.place import Place
from portproof.observe.events.patching import wrapped
from portproof.observe.events.steps import Listener, Step, watching_steps
from portproof.observe.events.tensors import tensors_in
from portproof.observe.record.places import user_places
from portproof.observe.record.setting import built_at
from portproof.observe.script import Enough

# A script that goes this long without a step is not going to take one.
MAX_PASSES_A_STEP = 300
_RETURN_NO_TENSOR = frozenset({"item", "float", "int", "tolist", "numpy", "array", "setitem", "set_grad_enabled"})
_READ_ONLY_THE_FIRST = frozenset({"type_as", "to", "expand_as", "view_as", "reshape_as"})


class Relay(TorchFunctionMode, Listener):
    def __init__(self, scene: Scene, observers: Sequence[Observer], steps: int) -> None:
        super().__init__()
        self._scene, self._observers, self._steps = scene, observers, steps
        self._home = (os.getpid(), threading.get_ident())
        self._loaders: weakref.WeakKeyDictionary[Any, tuple[Place, ...]] = weakref.WeakKeyDictionary()
        self._iterators: weakref.WeakKeyDictionary[Any, DataLoader[Any]] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def relaying(self) -> Iterator[None]:
        with (
            watching_steps(self._scene.parameters, self) as self._scene.steps,
            wrapped(nn.Module, "_call_impl", self._call_module),
            wrapped(DataLoader, "__init__", self._make_loader),
            wrapped(_BaseDataLoaderIter, "__init__", self._make_iterator),
            wrapped(_BaseDataLoaderIter, "__next__", self._next_batch),
            register_module_module_registration_hook(self._adopt),
            self,
        ):
            yield

    def _away(self) -> bool:
        """A data loader's worker inherits all this when it is forked, but has nobody to tell."""
        return (os.getpid(), threading.get_ident()) != self._home

    def _tell(self, event: str, *details: Any) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for observer in self._observers:
                getattr(observer, event)(*details)

    def _adopt(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        self._scene.parents[id(parent)] = parent

    def _make_loader(self, make: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        make(loader, *args, **kwargs)
        self._loaders[loader] = user_places()

    def _make_iterator(self, make: Callable[..., None], iterator: Any, loader: Any) -> None:
        make(iterator, loader)
        self._iterators[iterator] = loader

    def _next_batch(self, take: Callable[..., Any], iterator: Any) -> Any:
        batch = take(iterator)
        if not self._away() and (loader := self._iterators.get(iterator)) is not None:
            tensors = [tensor for tensor in tensors_in(batch) if not _is_unusual(tensor)]
            self._tell("after_batch", Batch(loader, self._loaders.get(loader, ()), tensors))
        return batch

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        if name in ("get", "set"):
            access, name = name, getattr(getattr(func, "__self__", None), "__name__", "")
            if name not in (("data", "T", "mT") if access == "get" else ("requires_grad",)):
                return func(*args, **kwargs)
        if self._away():
            self._scene.build.writes.active = False
            return func(*args, **kwargs)
        operands = () if name.endswith("_like") or name.startswith("new") else (*args, *kwargs.values())
        inputs = list(tensors_in(args[:1] if name in _READ_ONLY_THE_FIRST else operands))
        stock = [module for module in self._scene.stack[-1:] if type(module).__module__.startswith("torch.")]
        call = TorchCall(name, args, kwargs, inputs, built_at(stock[0])[:1] if stock else ())
        is_readable = not any(map(_is_unusual, inputs))
        if is_readable:
            self._tell("before_call", call)
        result = func(*args, **kwargs)
        call.outputs = inputs[:1] if name == "setitem" else [t for t in tensors_in(result) if not _is_unusual(t)]
        if call.outputs or name in _RETURN_NO_TENSOR:
            with torch._C.DisableTorchFunction():
                self._note(call)
                if not is_readable and any(output.requires_grad for output in call.outputs):
                    self._scene.hidden["calls on sparse, nested or vmapped tensors"] = None
            if is_readable:
                self._tell("after_call", call)
        return result

    def _note(self, call: TorchCall) -> None:
        nodes = [node for output in call.outputs if (node := node_of(output))]
        for node in nodes:
            notes(node).setdefault("places", (*call.layer, *call.places))
            notes(node).setdefault("name", call.name)
        if nodes or self._scene.forward or call.name in ("item", "float"):
            self._scene.used.update((id(t), t) for t in call.inputs if isinstance(t, nn.Parameter))

    def _call_module(self, call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        scene = self._scene
        if self._away():
            scene.hidden["modules called in other threads"] = None
            return call(module, *args, **kwargs)
        forward = None
        if scene.forward is None and next(module.parameters(), None) is not None:
            inputs = [tensor for tensor in tensors_in((*args, *kwargs.values())) if not _is_unusual(tensor)]
            forward = scene.forward = Forward(module, user_places(), inputs, torch.is_grad_enabled())
            self._tell("before_forward", forward)
        if scene.forward is not None:
            scene.called[id(module)] = module
        if isinstance(module, torch.jit.ScriptModule):  # its calls are hidden
            scene.hidden["calls inside TorchScript"] = None
            scene.used.update((id(parameter), parameter) for parameter in module.parameters())
        scene.stack.append(module)
        try:
            result = call(module, *args, **kwargs)
        finally:
            scene.stack.pop()
            if forward:
                scene.forward = None
        outputs = list(tensors_in(result))
        self._tell("after_module", module, outputs)
        if forward:
            self._tell("after_forward", forward, outputs)
            forward.inputs = []
        return result

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        log = self._scene.steps
        recent = log.backwards[-MAX_PASSES_A_STEP:]
        if len(recent) == MAX_PASSES_A_STEP and recent[0].steps_before == len(log.steps) and not recent[0].used:
            raise Enough
        self._tell("before_backward", roots, list(graph_behind(roots)))

    def before_step(self, step: Step) -> None:
        self._scene.build.close()
        self._tell("before_step", step)

    def after_step(self, step: Step) -> None:
        if len(self._scene.steps.steps) >= self._steps:
            raise Enough


def _is_unusual(tensor: torch.Tensor) -> bool:
    """Tensors whose elements can't simply be read: lazy, sparse, nested, on the meta device, or inside a vmap."""
    with torch._C.DisableTorchFunction():
        return (
            is_lazy(tensor)
            or tensor.layout != torch.strided
            or tensor.is_nested
            or tensor.is_meta
            or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        )
