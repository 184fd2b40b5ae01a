"""Computing a graph's nodes again: on other values, in another precision, or with edits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from portproof.ir.node import Node, ancestry, map_nodes

Patches = Mapping[Node, Node]  # a node, and the one that is computed in its place

# A recording leaves out the copies that PyTorch makes for these.
_NEED_CONTIGUOUS = (
    "native_group_norm",
    "nll_loss2d_forward",
    "_cdist_forward",
    "_pdist_forward",
)


class ReplayError(Exception):
    """A node can't be computed, most often because an edit changed a shape that it was recorded with."""


def compute(node: Node, value: Callable[[Node], torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Run one operation on the values of its inputs."""
    assert node.function is not None
    arguments: dict[str, Any] = map_nodes(node.arguments, value)
    asked = arguments.get("dtype")
    if isinstance(asked, torch.dtype) and asked.is_floating_point:
        arguments["dtype"] = dtype
    if node.op in _NEED_CONTIGUOUS:
        first = next(iter(arguments))
        arguments[first] = arguments[first].contiguous()
    try:
        result = node.function(**arguments)
    except (RuntimeError, IndexError, ValueError, TypeError) as problem:
        raise ReplayError(f"{node.op}: {problem}") from problem
    tensor: torch.Tensor = result if node.result is None else result[node.result]
    if tensor.is_floating_point() and tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    return tensor.detach() if tensor.requires_grad and not node.tracked else tensor


class Replay:
    """Values of nodes, each computed once. `given` supplies the leaves, and any other node that it knows."""

    def __init__(
        self,
        given: Callable[[Node], torch.Tensor | None],
        patches: Patches | None = None,
        dtype: torch.dtype = torch.float32,
        after: Callable[[Node, torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        self.values: dict[Node, torch.Tensor] = {}
        self._given = given
        self._patches = {} if patches is None else patches
        self._dtype = dtype
        self._after = after

    def value(self, node: Node) -> torch.Tensor:
        if node not in self.values:
            for step in ancestry([node], self._is_known, lambda item: self._patches.get(item, item).inputs)[0]:
                result = compute(self._patches.get(step, step), self.values.__getitem__, self._dtype)
                self.values[step] = self._after(step, result) if self._after else result
        return self.values[node]

    def _is_known(self, node: Node) -> bool:
        if node in self.values:
            return True
        value = node.value if node.kind == "constant" else self._given(node)
        if value is None:
            if node.is_leaf:
                raise ReplayError(f"no value for {node.name or node.op}")
            return False
        self.values[node] = value.to(self._dtype) if value.is_floating_point() else value
        return True
