"""The setting in which the user's PyTorch code runs: on the CPU, uncompiled, with constructors' lines noted."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from portproof.ir.place import Place
from portproof.observe.record.places import user_places

_BUILT_AT = "_portproof_built_at"
_FROZEN_AT = "_portproof_frozen_at"
_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool")


def _plain(places: tuple[Place, ...]) -> tuple[tuple[Any, ...], ...]:
    """Tuples on the user's own objects survive deepcopy, and need nothing of ours to unpickle."""
    return tuple((place.file, place.line, place.library, "", place.span) for place in places)


def frozen_at(weight: torch.Tensor) -> tuple[Place, ...]:
    """The line that last set requires_grad."""
    return tuple(Place(*place) for place in vars(weight).get(_FROZEN_AT, ()))


def built_at(module: nn.Module) -> tuple[Place, ...]:
    return tuple(Place(*place) for place in module.__dict__.get(_BUILT_AT, ()))


@contextlib.contextmanager
def building() -> Iterator[None]:
    """For importing and building a side."""
    construct = nn.Module.__init__

    def noting_init(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        construct(module, *args, **kwargs)
        frame = sys._getframe(1)
        while frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module and frame.f_back:
            frame = frame.f_back
        module.__dict__[_BUILT_AT] = _plain(user_places(frame))

    def uncompiled(model: Any = None, **options: Any) -> Any:
        return (lambda function: function) if model is None else model

    with (
        mock.patch.object(nn.Module, "__init__", noting_init),
        mock.patch.object(nn.Module, "compile", lambda *args, **kwargs: None),
        mock.patch.object(torch, "compile", uncompiled),
        on_cpu(),
    ):
        yield


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """Requests for a GPU do nothing, in the older spellings too."""
    types = {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _TENSOR_TYPES}
    with mock.patch.multiple(torch.cuda, **types), _OnCpu():
        yield


def _on_cpu(argument: Any) -> Any:
    is_gpu = isinstance(argument, torch.device | str) and str(argument).partition(":")[0] in ("cuda", "mps")
    return torch.device("cpu") if is_gpu else argument


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "requires_grad_" or (name == "__set__" and func.__self__.__name__ == "requires_grad"):
            vars(args[0])[_FROZEN_AT] = _plain(user_places())
        if name == "type":
            args = tuple(each.replace(".cuda.", ".") if isinstance(each, str) else each for each in args)
        if name in ("to", "_parse_to"):
            args = tuple(_on_cpu(argument) for argument in args)
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        return func(*args, **(kwargs or {}))
