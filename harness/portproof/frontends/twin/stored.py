"""A reference's graph, as the worker stored it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from portproof.ir.place import Place

Ref = tuple[str, int]


@dataclass(frozen=True)
class Operation:
    name: str
    type: str
    inputs: tuple[Ref, ...]
    attrs: Mapping[str, Any]
    outputs: int = 1
    after: tuple[str, ...] = ()  # what places it inside a TensorFlow 1 loop or branch
    layer: str = ""
    place: Place | None = None
    tap: str | None = None  # under which the worker stored its results
    tapped: tuple[int, ...] = ()  # which of its outputs those are


@dataclass(frozen=True)
class Body:
    """The graph itself or one of its functions, in an order that can be run."""

    arguments: tuple[str, ...]
    operations: tuple[Operation, ...]
    returns: tuple[Ref | None, ...]

    @cached_property
    def used(self) -> frozenset[Ref | None]:
        return frozenset(ref for operation in self.operations for ref in operation.inputs).union(self.returns)

    @cached_property
    def last_uses(self) -> Mapping[str, list[str]]:
        """By operation, those whose results nothing needs after it."""
        last = {name: operation.name for operation in self.operations for name, _ in operation.inputs}
        returned = {ref[0] for ref in self.returns if ref}
        spent: dict[str, list[str]] = {}
        for name, reader in last.items():
            if name not in returned:
                spent.setdefault(reader, []).append(name)
        return spent


@dataclass(frozen=True)
class StoredGraph:
    paths: tuple[str, ...]
    body: Body
    functions: Mapping[str, Body]
    trainable: frozenset[str]  # of the weights that it writes


def read_graph(
    section: Mapping[str, Any], array: Callable[[str], np.ndarray], tidy: Callable[[Body], Body]
) -> StoredGraph:
    def attribute(value: Any) -> Any:
        if isinstance(value, float):
            return as_written(np.float32(value))
        if isinstance(value, dict) and "cells" in value:
            return _for_torch(np.array(value["cells"], value["dtype"]).reshape(value["shape"]))
        return _for_torch(array(value["array"])) if isinstance(value, dict) and "array" in value else value

    def operation(entry: Mapping[str, Any]) -> Operation:
        return Operation(
            entry["name"],
            entry["op"],
            tuple((name, index) for name, index in entry.get("inputs", ())),
            {key: attribute(value) for key, value in entry.get("attrs", {}).items()},
            entry.get("outputs", 0),
            tuple(entry.get("after", ())),
            entry.get("layer", ""),
            Place(*entry["place"]) if "place" in entry else None,
            entry.get("tap"),
            tuple(entry.get("tapped", ())),
        )

    def body(entry: Mapping[str, Any]) -> Body:
        returns = tuple((ref[0], ref[1]) if ref else None for ref in entry["returns"])
        return tidy(Body(tuple(entry["arguments"]), tuple(map(operation, entry["nodes"])), returns))

    functions = {name: body(entry) for name, entry in section["functions"].items()}
    return StoredGraph(
        tuple(section["paths"]), body(section["body"]), functions, frozenset(section.get("trainable", ()))
    )


def as_written(number: Any) -> Any:
    """The Python number that rounds to this one: 0.001, not 0.0010000000474974513."""
    return float(str(number[()])) if number.dtype == np.float32 else number.item()


def _for_torch(array: np.ndarray) -> np.ndarray:
    """PyTorch has hardly any arithmetic for wide unsigned integers."""
    return array.astype(np.int64) if array.dtype.kind == "u" and array.itemsize > 1 else array
