"""Which node each running tensor holds, through in-place writes and the views that they reach."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from portproof.ir.node import Node


@dataclass(frozen=True)
class StorageView:
    """The elements of a storage that a tensor shows."""

    storage: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> StorageView:
        if tensor.layout != torch.strided:  # a sparse tensor has no storage, and shares elements with nothing
            return StorageView(id(tensor), tuple(tensor.shape), (), 0)
        return StorageView(
            tensor.untyped_storage()._cdata, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        )

    @property
    def extent(self) -> int:
        return self.offset + 1 + sum((length - 1) * step for length, step in zip(self.shape, self.stride, strict=True))

    def elements_in(self, source: StorageView) -> torch.Tensor:
        """For each of our elements, its flat position in `source`, or -1."""
        lookup = torch.full((max(self.extent, source.extent),), -1)
        shown = lookup.as_strided(source.shape, source.stride, source.offset)
        addresses = torch.arange(len(lookup)).as_strided(source.shape, source.stride, source.offset)
        lookup[addresses.reshape(-1)] = torch.arange(shown.numel())
        return lookup.as_strided(self.shape, self.stride, self.offset).clone()


# Given a tensor, its node so far (None for a constant), a written node and the elements that it gives: the new node.
Merge = Callable[[torch.Tensor, Node | None, Node, torch.Tensor], Node]


class Bindings:
    def __init__(self, merge: Merge, keeps_data: bool = True) -> None:
        self._merge, self.keeps_data = merge, keeps_data
        # The tensors are kept so that no address is used twice. A weak reference does that, and lets the data go.
        self._by_id: dict[int, tuple[object, StorageView, Node, int]] = {}
        self._by_window: dict[StorageView, tuple[object, StorageView, Node, int]] = {}
        self._writes: dict[int, list[tuple[StorageView, Node]]] = {}

    def bind(self, tensor: torch.Tensor, node: Node) -> None:
        window = StorageView.of(tensor)
        held = tensor if self.keeps_data else StorageWeakRef(tensor.untyped_storage())
        entry = (held, window, node, len(self._writes.get(window.storage, ())))
        self._by_id[id(tensor)] = entry
        if node.op != "detach":
            self._by_window[window] = entry

    def write(self, tensor: torch.Tensor, node: Node) -> None:
        window = StorageView.of(tensor)
        self._writes.setdefault(window.storage, []).append((window, node))
        self.bind(tensor, node)

    def was_written(self, tensor: torch.Tensor) -> bool:
        return StorageView.of(tensor).storage in self._writes

    def node(self, tensor: torch.Tensor) -> Node | None:
        """None for a tensor that no input, weight or draw has reached."""
        window = StorageView.of(tensor)
        entry = self._by_id.get(id(tensor))
        if entry is None or entry[1] != window:
            entry = self._by_window.get(window)  # as after `tensor.data = other`
        node, seen = entry[2:] if entry else (None, 0)
        while node is not None and node.op == "detach" and tensor.grad_fn is not None:
            node = node.inputs[0]  # autograd hands a saved result back as a detached one, and then attaches it again
        later = self._writes.get(window.storage, [])[seen:]
        for written, source in later:
            if written == window:
                node = source
            elif tensor.numel() and source.size:
                elements = window.elements_in(written)
                if bool((elements >= 0).any()):
                    node = self._merge(tensor, node, source, elements)
        if later and node is not None:
            self.bind(tensor, node)
        return node
