"""What every dispatch mode of ours needs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class QuickDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operation imports the compiler, which takes seconds.
        return False


@functools.cache
def _signature(function: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    parameters = function._schema.arguments
    defaults = {item.name: item.default_value for item in parameters if item.has_default_value()}
    return tuple(item.name for item in parameters), defaults


def named_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """An ATen call's arguments by name, in the schema's order, with the defaults filled in."""
    names, defaults = _signature(function)
    given = {**defaults, **dict(zip(names, args, strict=False)), **(kwargs or {})}
    return {name: given[name] for name in names if name in given}


@functools.cache
def written_arguments(function: Any) -> tuple[str, ...]:
    return tuple(item.name for item in function._schema.arguments if item.alias_info and item.alias_info.is_write)
