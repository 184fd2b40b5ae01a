"""Convolutions and pools as sliding windows, with the padding and the cropping around them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F

from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.ir.node import Node
from portproof.ir.vocabulary import PADS
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

Pads = tuple[tuple[int, int], ...]
_FILLS = {"reflection": "reflect", "replication": "replicate"}


@dataclass(frozen=True)
class Window:
    """A sliding window with the padding around it, by spatial axis."""

    kind: str  # "convolution", "transposed", "max" or "average"
    size: tuple[int, ...] = field(compare=False)  # of the input, before padding
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: Pads  # for a transposed convolution, what is cut from the full result
    fill: str  # "zeros", "ignored", "reflect" or "replicate"
    outer: Pads = field(default=(), compare=False)  # the part of `pads` that separate calls add
    pad_calls: tuple[Node, ...] = field(default=(), compare=False)
    cropped: Pads = field(default=(), compare=False)  # what later calls cut off again, and `pads` leaves out

    def along(self, other: Window) -> Window | None:
        """On the axes of `other`: a 1-D window may be written as a 2-D one with an idle axis."""
        if len(self.size) == len(other.size) and self.busy() == other.busy():
            return self
        if len(self.busy()) != len(other.busy()):
            return self if len(self.size) == len(other.size) else None
        axes = dict(zip(other.busy(), self.busy(), strict=True))

        def moved(values: Sequence[Any], idle: Any) -> Any:
            return tuple(values[axes[axis]] if axis in axes else idle for axis in range(len(other.size)))

        lengths = {name: moved(getattr(self, name), 1) for name in ("size", "kernel", "stride", "dilation")}
        return replace(self, pads=moved(self.pads, (0, 0)), **lengths)

    def busy(self) -> list[int]:
        return [axis for axis, length in enumerate(self.size) if length > 1 or self.kernel[axis] > 1]

    @property
    def is_same(self) -> bool:
        """Whether it pads as TensorFlow's SAME does at this size."""
        axes = zip(self.size, self.kernel, self.stride, self.dilation, strict=True)
        totals = [max(-n % s + d * (k - 1) + 1 - s, 0) for n, k, s, d in axes]
        return self.pads == tuple((total // 2, total - total // 2) for total in totals)

    @property
    def is_symmetric(self) -> bool:
        return all(low == high for low, high in self.pads)


@dataclass(frozen=True)
class WindowPair:
    """One of the port's windows, and one of the reference's that it may be meant to be."""

    node: Node
    counterpart: Node
    ours: Window
    theirs: Window
    patch: Node  # the port's operation with the reference's window

    @property
    def setting(self) -> str:
        """The first that differs."""
        names = ("kind", "kernel", "stride", "dilation", "pads", "fill")
        return next(name for name in names if getattr(self.ours, name) != getattr(self.theirs, name))

    @property
    def noun(self) -> str:
        return {"convolution": "convolution", "transposed": "transposed convolution"}.get(self.ours.kind, "pool")

    def diagnosis(self, cause: str, problem: str, fix: str, used: str, wanted: str, **fields: Any) -> Diagnosis:
        node, calls = self.node, self.ours.pad_calls
        pads_apart = cause == "padding" and (self.ours.outer == self.ours.pads or self.ours.cropped)
        blamed = (*calls, node) if pads_apart else (node, *calls)
        return Diagnosis(cause, problem, fix, used, wanted, blamed, (self.counterpart,), {node: self.patch}, **fields)


def mismatches(segment: Segment) -> Iterator[WindowPair]:
    for node in port_nodes(segment, "convolution", "pool"):
        current = segment.now(node)
        whole = _read(current, segment.alignment.port.graph.consumers)
        cropped = _cropped(whole, node, segment) if whole else None
        # A crop after a transposed convolution may be a layer of its own, which the reference has too.
        alone = _read(current, {}) if whole and whole.kind == "transposed" and whole.pad_calls else None
        for ours, other in itertools.product([cropped, whole, alone], reference_nodes(segment, current.kind)):
            theirs = _read(other, segment.alignment.reference.graph.consumers)
            theirs = theirs.along(ours) if ours and theirs else None
            if ours is None or theirs is None or ours == theirs:
                continue
            if current.kind == "pool" or (ours.kernel, ours.kind) == (theirs.kernel, theirs.kind):
                edit = applied(functools.partial(_slide, current, ours, theirs), node, *current.inputs)
                yield WindowPair(node, other, ours, theirs, edit)


def _cropped(window: Window, node: Node, segment: Segment) -> Window | None:
    """With a stride of one, to cut the result is to pad less."""
    cuts, calls = _later_crop(node, segment.alignment.port.graph.consumers)
    if window.kind != "convolution" or max(window.stride) > 1 or not calls or calls[-1] not in segment.port:
        return None
    pads = tuple((low - a, high - b) for (low, high), (a, b) in zip(window.pads, cuts, strict=True))
    return replace(window, pads=pads, pad_calls=(*calls, *window.pad_calls), cropped=cuts)


def _each(value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * rank if len(values) == 1 else values


def _read(node: Node, consumers: Mapping[Node, list[Node]]) -> Window | None:
    given, source = node.arguments, node.inputs[0]
    rank = len(node.shape) - 2
    if node.kind == "convolution":
        kind, kernel = "transposed" if given["transposed"] else "convolution", given["weight"].shape[2:]
    elif "kernel" in given or "kernel_size" in given:
        kind, kernel = (
            "max" if "max" in node.op else "average",
            _each(given.get("kernel", given.get("kernel_size")), rank),
        )
    else:
        return None
    if len(kernel) != rank or node.result:
        return None
    stride, dilation = _each(given["stride"] or kernel, rank), _each(given.get("dilation", 1), rank)
    own = (
        [tuple(pair) for pair in given["pads"]] if "pads" in given else [(p, p) for p in _each(given["padding"], rank)]
    )
    if kind == "transposed":
        own = [(low, high - more) for (low, high), more in zip(own, _each(given["output_padding"], rank), strict=True)]
        later, calls = _later_crop(node, consumers)
        cut = tuple((a + c, b + d) for (a, b), (c, d) in zip(own, later, strict=True))
        return Window(kind, source.shape[2:], kernel, stride, dilation, cut, "zeros", later, calls)
    if given.get("ceil_mode"):
        spans = zip(own, source.shape[2:], node.shape[2:], kernel, stride, strict=True)
        own = [(low, max(high, (out - 1) * step + k - size - low)) for (low, high), size, out, k, step in spans]
    counts = kind == "convolution" or (given.get("count_include_pad") and any(_each(given["padding"], rank)))
    outer, fill, calls = _outer_padding(source, rank)
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(own, outer, strict=True))
    size = tuple(length - low - high for length, (low, high) in zip(source.shape[2:], outer, strict=True))
    fill = fill or ("zeros" if counts else "ignored")
    return Window(kind, size, kernel, stride, dilation, pads, fill if any(map(any, pads)) else "zeros", outer, calls)


def _amounts(pad: Node) -> list[tuple[int, int]]:
    flat = list(pad.arguments.get("pad", pad.arguments.get("padding")))
    pairs = [(flat[start], flat[start + 1]) for start in range(0, len(flat), 2)]
    return [(0, 0)] * (len(pad.shape) - len(pairs)) + pairs[::-1]


def _outer_padding(node: Node, rank: int) -> tuple[Pads, str, tuple[Node, ...]]:
    """The padding that separate calls put around a window's input, followed through changes of layout."""
    axes: list[int | None] = list(range(2, rank + 2))
    pads, fill, calls = [(0, 0)] * rank, "", []
    while node.kind == "move" and len(node.inputs) == 1:
        source = node.inputs[0]
        if node.op in PADS:
            more = [(0, 0) if axis is None else _amounts(node)[axis] for axis in axes]
            pads = [(a + c, b + d) for (a, b), (c, d) in zip(pads, more, strict=True)]
            constant = "ignored" if node.arguments.get("value", 0) < -1e30 else "zeros"
            fill = _FILLS.get(node.op.split("_")[0], constant) if any(map(any, more)) else fill
            calls.append(node)
        elif node.op == "permute":
            axes = [None if axis is None else node.arguments["dims"][axis] % len(node.shape) for axis in axes]
        elif node.op in ("reshape", "squeeze", "unsqueeze") and _busy_lengths(node) == _busy_lengths(source):
            ours, theirs = ([axis for axis, n in enumerate(each.shape) if n > 1] for each in (node, source))
            axes = [theirs[ours.index(axis)] if axis in ours else None for axis in axes]
        else:
            break
        node = source
    return tuple(pads), fill, tuple(calls)


def _later_crop(node: Node, consumers: Mapping[Node, list[Node]]) -> tuple[Pads, tuple[Node, ...]]:
    """What separate calls cut from a convolution's result."""
    cuts, calls = [(0, 0)] * len(node.shape), []
    while len(readers := consumers.get(node, [])) == 1:
        source = node
        node = readers[0]
        if node.op == "constant_pad_nd" and min(map(min, _amounts(node))) < 0:
            cuts = [(a - c, b - d) for (a, b), (c, d) in zip(cuts, _amounts(node), strict=True)]
            calls.append(node)
        elif node.op == "slice":
            axis = node.arguments["dim"]
            start = (node.arguments["start"] or 0) % source.shape[axis]
            low, high = cuts[axis]
            cuts[axis] = (low + start, high + source.shape[axis] - start - node.shape[axis])
            calls.append(node)
        elif node.kind != "elementwise":
            break
    return tuple(cuts[2:]), tuple(calls)


def _busy_lengths(node: Node) -> list[int]:
    return [length for length in node.shape if length > 1]


def flat(pads: Pads, sign: int = 1) -> list[int]:
    return [sign * amount for pair in reversed(pads) for amount in pair]


def _slide(node: Node, ours: Window, theirs: Window, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    """The port's operation, with its own weights and the reference's window."""
    rank, pads = len(ours.size), flat(theirs.pads)
    if node.kind == "convolution":
        settings = (theirs.stride, [0] * rank, theirs.dilation, ours.kind == "transposed", [0] * rank)
        if ours.kind == "transposed":
            return F.pad(
                torch.convolution(x, weights[0], None, *settings, node.arguments["groups"]),
                [a - b for a, b in zip(flat(ours.outer), pads, strict=True)],
            )
    x = F.pad(x, flat(ours.outer, -1))
    if theirs.fill in _FILLS.values():
        padded = F.pad(x, pads, theirs.fill)
    else:
        padded = F.pad(x, pads, value=-math.inf if (theirs.kind, theirs.fill) == ("max", "ignored") else 0.0)
    if node.kind == "convolution":
        slid = torch.convolution(padded, weights[0], None, *settings, node.arguments["groups"])
        return F.pad(slid, flat(ours.cropped)) if ours.cropped else slid
    pool = getattr(F, f"{'max' if theirs.kind == 'max' else 'avg'}_pool{rank}d")
    result: torch.Tensor = pool(padded, theirs.kernel, theirs.stride)
    if (theirs.kind, theirs.fill) == ("average", "ignored"):
        result = result / pool(F.pad(torch.ones_like(x[:1, :1]), pads), theirs.kernel, theirs.stride)
    return result


def one(values: Sequence[int]) -> str:
    return str(values[0]) if len(set(values)) == 1 else str(tuple(values))
