"""The user's own autograd.Function: recorded and replayed whole, or its backward would be lost."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.autograd import Function

# Called with the class, its arguments, its keywords, and what runs it.
Listener = Callable[[Any, Sequence[Any], dict[str, Any], Callable[[], Any]], Any]


class CustomFunction:
    """Calls an autograd.Function again."""

    def __init__(self, owner: Any, keywords: dict[str, Any]) -> None:
        self.owner = owner
        self._keywords = keywords

    def __call__(self, **arguments: Any) -> Any:
        # The function may write to its arguments, which a replay shares with other nodes.
        copies = [item.clone() if isinstance(item, torch.Tensor) else item for item in arguments.values()]
        return self.owner.apply(*copies, **self._keywords)


@contextlib.contextmanager
def intercepting(listener: Listener) -> Iterator[None]:
    original = next(vars(each)["apply"] for each in Function.__mro__ if "apply" in vars(each))

    def apply(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if owner.__name__ == "CheckpointFunction":
            return args[0](*args[2:])
        run = functools.partial(original.__get__(None, owner), *args, **kwargs)
        return listener(owner, args, kwargs, run) if _is_users(owner) else run()

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Function, "apply", classmethod(apply)))
        # `reverse = Reverse.apply` is bound before any recording starts, so there only forward can be caught.
        for owner in Function.__subclasses__():
            if _is_users(owner) and "forward" in vars(owner):
                stack.enter_context(mock.patch.object(owner, "forward", staticmethod(_announcing(owner, listener))))
        yield


def _is_users(owner: Any) -> bool:
    return not owner.__module__.startswith("torch.")


def _announcing(owner: Any, listener: Listener) -> Callable[..., Any]:
    forward = owner.forward
    skipped = int(owner.setup_context is Function.setup_context)  # the context comes first, in the older style

    @functools.wraps(forward)
    def announced(*args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            result = forward(*args, **kwargs)
            return result.clone() if any(result is argument for argument in args) else result

        return listener(owner, args[skipped:], kwargs, run)

    return announced
