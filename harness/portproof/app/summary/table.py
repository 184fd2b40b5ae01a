"""A summary as data, and as text."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.console import RenderableType

from portproof.report.console import columns, text
from portproof.report.text import as_line, counted, shape_text


@dataclass(frozen=True)
class LayerRow:
    name: str
    kind: str
    shape: list[int | None] | None  # of its output
    parameters: int


@dataclass(frozen=True)
class Variable:
    name: str
    shape: list[int]
    trainable: bool | None  # a file of weights doesn't say
    mean: float | None
    deviation: float | None


@dataclass(frozen=True)
class Summary:
    name: str
    framework: str
    inputs: list[dict[str, Any]]
    layers: list[LayerRow]
    variables: list[Variable]
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def from_plain(cls, name: str, plain: dict[str, Any]) -> Summary:
        """From the form in which portproof_worker.summary writes it."""
        layers = [LayerRow(**row) for row in plain["layers"]]
        variables = [Variable(**row) for row in plain["variables"]]
        return cls(name, plain["framework"], plain["inputs"], layers, variables, plain.get("remarks", []))


def blocks(summary: Summary) -> Iterator[RenderableType]:
    total = sum(math.prod(variable.shape) for variable in summary.variables)
    size = f"{counted(len(summary.variables), 'variable')}, {counted(total, 'value')}"
    if any(variable.trainable is not None for variable in summary.variables):
        trained = sum(math.prod(variable.shape) for variable in summary.variables if variable.trainable)
        size += f", {trained:,} trainable"
    yield text(f"{as_line(summary.name)} ({summary.framework}): {size}", "bold")
    layers = [
        [layer.name, layer.kind, _shape(layer.shape), f"{layer.parameters:,}" if layer.parameters else ""]
        for layer in summary.layers
    ]
    yield from _table(["layer", "kind", "output", "values"], layers, right=(3,))
    trainable = {True: "yes", False: "no", None: "-"}
    variables = [
        [v.name, _shape(v.shape), trainable[v.trainable], _number(v.mean), _number(v.deviation)]
        for v in summary.variables
    ]
    yield from _table(["variable", "shape", "trainable", "mean", "deviation"], variables, right=(3, 4))
    for remark in summary.remarks:
        yield text(" ")
        yield text(remark)


def _table(titles: list[str], rows: list[list[str]], right: tuple[int, ...]) -> Iterator[RenderableType]:
    if rows:
        yield text(" ")
        cells = [[text(title, "bold") for title in titles], *([text(as_line(cell)) for cell in row] for row in rows)]
        yield columns(cells, indent=1, right=right)


def _shape(shape: list[Any] | None) -> str:
    return shape_text(shape).replace("None", "?")


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
