"""Recording one pass of PyTorch code, operation by operation."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from portproof.ir.node import Graph, Node, Origin, Side
from portproof.ir.place import Place
from portproof.observe.record import draws
from portproof.observe.record.builder import GraphBuilder
from portproof.observe.record.custom import CustomFunction, intercepting
from portproof.observe.record.dispatch import QuickDispatchMode, named_arguments, written_arguments
from portproof.observe.record.marks import PRIMITIVES, primitive_listener
from portproof.observe.record.opened import run_opened
from portproof.observe.record.places import user_places

_ESCAPES = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)


class Recorder:
    """Declare the leaves, run the code inside `recording()`, then `finish`."""

    def __init__(self, side: Side, keeps_data: bool = True) -> None:
        """Without `keeps_data` memory stays flat over a long loop, but a constant's lines are not known."""
        self.builder = GraphBuilder(side, keeps_data)
        self.context = Origin(in_model=False)  # the layer now running
        self.follows_stack = True  # false for the twin, which states its own origins
        self._draws = itertools.count()  # a draw is named by its position among all random calls, used or not
        self._calls = itertools.count()
        self._paused = False
        self._in_call = False

    def leaf(self, kind: Any, name: str, tensor: torch.Tensor) -> Node:
        node = self.builder.add(kind, tensor, kind, name=name, origin=Origin(made_at=self.builder.built_at(tensor)))
        self.builder.bindings.bind(tensor, node)
        return node

    def finish(self, outputs: Mapping[str, torch.Tensor], updated: Mapping[str, torch.Tensor]) -> Graph:
        results = {path: self.builder.node(tensor) for path, tensor in outputs.items()}
        latest = {name: self.builder.node(tensor) for name, tensor in updated.items()}
        written = {name: node for name, node in latest.items() if node.kind != "weight"}
        return self.builder.finish(results, written)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(primitive_listener.reset, primitive_listener.set(self._primitive))
            stack.enter_context(intercepting(self._custom))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # fused attention would hide its steps
            if self.follows_stack:
                stack.enter_context(_Calls(self))
            stack.enter_context(_Operations(self))
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def start_call(self, name: str, places: tuple[Place, ...] | None = None) -> None:
        places = user_places(sys._getframe(1)) if places is None else places
        self.builder.origin = replace(self.context, call=name, number=next(self._calls), places=places)

    def on_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if self._paused or self._in_call or name in ("__get__", "size", "dim"):
            return function(*args, **kwargs)
        self.start_call(name)
        self._in_call = True
        try:
            if function in _ESCAPES:
                self.builder.note_escape(args[0])
            opened = run_opened(function, args, kwargs)
            return function(*args, **kwargs) if opened is None else opened
        finally:
            self._in_call = False

    def on_operation(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._paused:
            return function(*args, **kwargs)
        if self.follows_stack and not self._in_call:
            self.start_call(function.__name__.split(".")[0])  # TorchScript, or a tensor's property
        arguments = named_arguments(function, args, kwargs)
        form = draws.plain_form(function, arguments) if torch.Tag.nondeterministic_seeded in function.tags else None
        if form is None:
            return self.builder.run(function, arguments, lambda: function(*args, **kwargs))
        result = function(*args, **kwargs)
        is_whole = form[0] == "uniform" and not result.is_floating_point()
        whole = torch.full(result.shape, 0.5, device=result.device) if is_whole else result
        parts = [part.clone() for part in draws.parts_of(function, whole)]
        node, *_ = [self.draw(str(next(self._draws)), form[0], part) for part in parts]
        with _Operations(self):
            shaped = form[1](draws.joined(parts))
            shaped = shaped.to(result.dtype) if is_whole and shaped.dtype != result.dtype else shaped
        bind = self.builder.bindings.write if written_arguments(function) else self.builder.bindings.bind
        bind(result, self.builder.bindings.node(shaped) or node)
        return result

    def draw(self, key: str, kind: str, tensor: torch.Tensor) -> Node:
        with self.paused():
            # Only the kinds that can't be drawn again need their recorded value.
            value = None if kind in ("uniform", "normal", "truncated") else tensor.detach().cpu().clone()
        node = self.builder.add(kind, tensor, "draw", name=key, value=value)
        self.builder.bindings.bind(tensor, node)
        return node

    def as_one_node(self, op: str, result: torch.Tensor, /, **arguments: Any) -> None:
        """Stand for something that ran while the recorder was paused. The node can't be replayed."""
        with self.paused():
            node = self.builder.add(op, result, "custom", arguments=self.builder.nodes_for(arguments))
            self.builder.bindings.bind(result, node)

    def _primitive(self, name: str, tensors: Sequence[Any], attributes: dict[str, Any]) -> Any:
        function = PRIMITIVES[name]
        arguments = inspect.signature(function).bind(*tensors, **attributes).arguments
        return self._whole(name, function, arguments, lambda: function(*tensors, **attributes))

    def _whole(self, op: str, function: Any, arguments: Any, execute: Callable[[], Any], **fields: Any) -> Any:
        """Record a call as one node, whatever it does inside."""
        if self._paused:
            return execute()
        with self.paused():
            nodes = self.builder.nodes_for(arguments) if self.builder.is_live(arguments) else None
            result = execute()
            if nodes is not None:
                self.builder.bind_results(op, function, nodes, result, **fields)
        return result

    def _custom(self, owner: Any, args: Sequence[Any], kwargs: dict[str, Any], execute: Callable[[], Any]) -> Any:
        if self.follows_stack and not self._paused:
            self.start_call(owner.__name__)
        arguments = {f"argument_{position}": item for position, item in enumerate(args)}
        return self._whole(
            owner.__name__, CustomFunction(owner, kwargs), arguments, execute, kind="custom", tracked=True
        )


class _Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.on_function(func, args, kwargs or {})


class _Operations(QuickDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._recorder.on_operation(func, args, kwargs or {})
