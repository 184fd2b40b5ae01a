"""One part of the batch that stays the same from step to step while another changes."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.autograd.graph import Node

from portproof.audit.losses import DIFFERENCES, LOSSES, PRODUCTS
from portproof.audit.scene import Call, Forward, Observer, Scene
from portproof.ir.place import Place
from portproof.observe.events.writes import Write
from portproof.report.finding import Finding

_ROWS, _COLUMNS = 128, 512
_FEWEST_REPEATS = 3


@dataclass(frozen=True)
class Site:
    """An argument of one call: a model's "input" or a loss's "target"."""

    role: str
    places: tuple[Place, ...]
    index: int


@dataclass(frozen=True)
class Part:
    """A sample of what one site was given in one pass."""

    site: Site
    rows: int
    cells: torch.Tensor
    spread: torch.Tensor  # of each row: unmoved by flips and shifts
    made: Write | None


class Batches(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._parts: dict[Site, list[Part]] = defaultdict(list)
        self._inputs: list[Part] = []

    def before_forward(self, forward: Forward) -> None:
        sites = ((Site("input", forward.places, index), tensor) for index, tensor in enumerate(forward.inputs))
        self._inputs = [part for site, tensor in sites if forward.with_gradients and (part := self._part(site, tensor))]

    def after_forward(self, forward: Forward, outputs: list[torch.Tensor]) -> None:
        for part in self._inputs:
            self.pin(outputs, part)

    def after_call(self, call: Call) -> None:
        if call.outputs and call.outputs[0].requires_grad:
            for index, target in enumerate(self._targets(call)):
                if part := self._part(Site("target", call.places, index), target):
                    self.pin(call.outputs, part)

    def _targets(self, call: Call) -> list[torch.Tensor]:
        if call.name in LOSSES:
            return [call.argument(1, "target")]
        if self.scene.forward or any(isinstance(tensor, torch.nn.Parameter) for tensor in call.inputs):
            return []
        fixed = [tensor for tensor in call.inputs if not tensor.requires_grad]
        if call.name in DIFFERENCES:
            return [tensor for tensor in fixed if tensor.numel() == call.outputs[0].numel()]
        if call.name in PRODUCTS:  # one-hot or binary labels
            return [t for t in fixed if t.shape == call.outputs[0].shape and bool(((t == 0) | (t == 1)).all())]
        return fixed if call.name == "gather" else []

    def _part(self, site: Site, tensor: torch.Tensor) -> Part | None:
        if tensor.requires_grad or not tensor.ndim or len(tensor) < 2 or not tensor.numel() or tensor.is_complex():
            return None
        rows = tensor[:_ROWS].reshape(min(len(tensor), _ROWS), -1)
        cells = rows[:, :: max(1, rows.shape[1] // _COLUMNS) | 1].to("cpu", torch.float32, copy=True).nan_to_num()
        history = self.scene.build.history(tensor)
        return Part(site, len(tensor), cells, rows.float().std(1, correction=0).cpu(), history[-1] if history else None)

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        for site, part in {part.site: part for part in self.pinned(nodes)}.items():
            self._parts[site].append(part)

    def findings(self, crash: BaseException | None) -> Iterator[Finding]:
        series = [parts for parts in self._parts.values() if len(parts) > _FEWEST_REPEATS]
        stale = [parts for parts in series if _repeats(parts) and _is_data(parts[0]) and _is_data(parts[-2])]
        if len({parts[0].site.role for parts in stale}) != 1:
            return  # fixed inputs with their own fixed targets belong together
        for parts in stale:
            first = parts[0]
            moving = next((other[0] for other in series if _belong(first, other[0]) and _is_renewed(other)), None)
            if moving:
                made = first.made.places if first.made else ()
                yield Finding(
                    "stale-batch",
                    "error",
                    "preprocessing",
                    f"The same {first.site.role}s are used in step after step, while the {moving.site.role}s change.",
                    fix="Take every part of the batch from the loader inside the loop, in the same statement.",
                    confirmed=True,
                    where=(*first.site.places[:1], *made[:1], *moving.site.places[:1], *made[1:]),
                )
                return


def _belong(stale: Part, moving: Part) -> bool:
    """Whether two parts are of one batch. A generator's noise belongs with the real samples of its step."""
    is_noise = stale.made is not None and stale.made.action in ("randn", "rand", "normal")
    same_rows = max(stale.rows, moving.rows) % min(stale.rows, moving.rows) == 0
    if stale.site.role == "target":
        return same_rows and moving.site.role == "input"
    return stale.rows == moving.rows and (moving.site.role == "target" or is_noise)


def _pairs(parts: list[Part]) -> Iterator[tuple[Part, Part, int]]:
    """Consecutive passes, with the number of rows that both have: the last batch may be short."""
    for first, second in itertools.pairwise(parts):
        if first.cells.shape[1] == second.cells.shape[1]:
            yield first, second, min(len(first.cells), len(second.cells))


def _repeats(parts: list[Part]) -> bool:
    # Not all: a part taken once an epoch changes between epochs.
    same = sum(torch.equal(first.cells[:rows], second.cells[:rows]) for first, second, rows in _pairs(parts))
    return same >= max(_FEWEST_REPEATS, 0.6 * (len(parts) - 1))


def _is_renewed(parts: list[Part]) -> bool:
    """Whether each pass has other samples, as against the same ones augmented."""
    if any(first.cells.shape[1] != second.cells.shape[1] for first, second in itertools.pairwise(parts)):
        return True
    cells = [_likeness(first.cells[:rows], second.cells[:rows]) for first, second, rows in _pairs(parts)]
    spreads = [_likeness(first.spread[:rows], second.spread[:rows]) for first, second, rows in _pairs(parts)]
    return not _repeats(parts) and statistics.median(cells) < 0.4 and statistics.median(spreads) < 0.8


def _likeness(first: torch.Tensor, second: torch.Tensor) -> float:
    first, second = first - first.mean(0), second - second.mean(0)
    return float((first * second).sum() / (first.norm() * second.norm()).clamp(min=1e-20))


def _is_data(part: Part) -> bool:
    """Some things repeat by design: a GAN's ones and zeros, a contrastive loss's arange, a causal mask."""
    cells = part.cells
    if any(torch.equal(cells[period:], cells[:-period]) for period in range(1, len(cells) // 2 + 1)):
        return False
    if cells.shape[1] > 1:
        return not (len(cells) == min(cells.shape[1], _ROWS) and len(cells.unique()) <= 2)
    labels, steps = cells[:, 0], cells[:, 0].diff()
    is_sorted = bool((steps >= 0).all() or (steps <= 0).all())
    each_once = len(labels.unique()) == len(labels) and bool(
        (labels == labels.round()).all() and labels.max() < part.rows
    )
    return not is_sorted and not each_once
