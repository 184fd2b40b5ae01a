"""A built model together with the log of its set-up."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

from portproof.observe.events.build import BuildLog
from portproof.observe.events.writes import Provenance, Write


@dataclass(frozen=True)
class Setup:
    log: BuildLog
    tensors: Mapping[str, torch.Tensor]  # the floating-point parameters and buffers in use
    feeds: Mapping[str, Collection[str]]  # layer -> the next layers that have weights
    arrays_are_loads: bool  # an array may also be an initialiser written in NumPy

    def history(self, name: str) -> list[Write]:
        return self.log.history(self.tensors[name])

    def is_load(self, write: Write) -> bool:
        return write.origin >= (Provenance.ARRAY if self.arrays_are_loads else Provenance.COPIED)

    def is_loaded(self, name: str) -> bool:
        return any(map(self.is_load, self.history(name)[-1:]))

    def is_parameter(self, name: str) -> bool:
        return isinstance(self.tensors[name], torch.nn.Parameter)

    def is_frozen(self, name: str) -> bool:
        return self.is_parameter(name) and not self.tensors[name].requires_grad

    def are_heads(self, names: Collection[str]) -> bool:
        """Whether these could be a new head: they can learn, and they sit after everything that is loaded."""
        loaded = {layer_of(name) for name in self.tensors if self.is_parameter(name) and self.is_loaded(name)}
        own = {layer_of(name) for name in names}
        after: set[str] = set()
        queue = list(own)
        while queue:
            fresh = set(self.feeds.get(queue.pop(), ())) - after
            after |= fresh
            queue += fresh
        return bool(loaded - own) and not (after - own) & loaded and not any(map(self.is_frozen, names))


def layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def layers_of(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(layer_of, names)))
