"""What the port's code could name at each of its calls, from one more recording."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from portproof.ir.node import Graph, Node
from portproof.ir.place import Place
from portproof.observe.record.passes import record_program
from portproof.observe.record.places import place_of
from portproof.observe.record.program import Program
from portproof.observe.record.recorder import Recorder
from portproof.source.models import path_code
from portproof_shared.ownership import owner

_MOST_ITEMS = 8  # of a list or a dict


@dataclass(frozen=True, eq=False)
class Scope:
    """One running function, as one call found it."""

    frame: FrameType  # tells one run of the function from the next
    place: Place
    tensors: Mapping[str, Node | torch.Tensor]  # by the code that names each; a constant has no node
    modules: Mapping[str, nn.Module]


class Scopes(Recorder):
    """`at[number]` is the stack of the call with that number, innermost first."""

    def __init__(self, program: Program, name: Any, batch: Mapping[str, torch.Tensor], graph: Graph) -> None:
        super().__init__("port")
        self.at: dict[int, list[Scope]] = {}
        self._known = {_identity(node): node for node in graph.nodes}
        self._weights = {id(program.tensor(key)): key for key in program.built}
        record_program(program, name, batch, recorder=self)

    def start_call(self, name: str, places: tuple[Place, ...] | None = None) -> None:
        super().start_call(name, places)
        frames = [frame for frame in _stack() if place_of(frame) in self.builder.origin.places]
        with self.paused():
            self.at[self.builder.origin.number] = list(map(self._scope, frames))

    def _scope(self, frame: FrameType) -> Scope:
        own = dict(frame.f_locals)
        named = {**{name: item for name, item in frame.f_globals.items() if torch.is_tensor(item)}, **own}
        for name, item in own.items():
            if isinstance(item, dict | list | tuple) and len(item) <= _MOST_ITEMS:
                items = item.items() if isinstance(item, dict) else enumerate(item)
                named |= {f"{name}[{json.dumps(key)}]": each for key, each in items if isinstance(key, str | int)}
        tensors = {name: self._node(item) for name, item in named.items() if torch.is_tensor(item)}
        modules = {name: item for name, item in own.items() if isinstance(item, nn.Module)}
        return Scope(
            frame, place_of(frame), {name: each for name, each in tensors.items() if each is not None}, modules
        )

    def _node(self, tensor: torch.Tensor) -> Node | torch.Tensor | None:
        node = self.builder.bindings.node(tensor)
        return tensor if node is None else self._known.get(_identity(node))

    def weights(self, scope: Scope) -> Iterator[tuple[str, Node | torch.Tensor]]:
        """The parameters and buffers of the modules that a scope can name."""
        for name, module in scope.modules.items():
            for path, tensor in (*module.named_parameters(), *module.named_buffers()):
                key = self._weights.get(id(tensor))
                if (found := tensor if key is None else self._known.get(("weight", key))) is not None:
                    yield path_code(name, path), found


def _identity(node: Node) -> object:
    """The same in every recording of a pass."""
    return (node.kind, node.name) if node.name else (node.origin.number, node.op, node.shape, node.result)


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if owner(frame.f_code.co_filename) == "user":
            yield frame
        frame = frame.f_back
