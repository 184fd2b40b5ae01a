"""Batches that go wrong: one part stays the same while another changes, or they come class by class."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.autograd.graph import Node
from torch.utils.data import SequentialSampler

from portproof.audit.losses import DIFFERENCES, LOSSES, PRODUCTS
from portproof.audit.scene import TOO_FEW, Batch, Forward, Observer, Scene, TorchCall, Watched
from portproof.ir.place import Place
from portproof.observe.events.writes import Write
from portproof.report.finding import Finding

_ROWS, _COLUMNS = 128, 512
_FEWEST_REPEATS = 3
_REMEMBERED = 32  # of the loaders' first tensors, and of their latest


@dataclass(frozen=True)
class Argument:
    """An argument of one call: a model's "input" or a loss's "target"."""

    role: str
    places: tuple[Place, ...]
    index: int


@dataclass(frozen=True)
class LoaderTensor:
    """A tensor in a DataLoader's batch."""

    batch: Batch  # without its tensors
    slot: int
    elements: torch.Tensor


@dataclass(frozen=True)
class BatchSample:
    """A sample of what one site was given in one pass."""

    site: Argument
    sizes: tuple[int, ...]  # of its first two axes; time may come before the batch
    elements: torch.Tensor
    spread: torch.Tensor  # of each row: unmoved by flips and shifts
    made: Write | None
    source: LoaderTensor | None
    behind: int  # how many batches its loader has given since
    labels: torch.Tensor | None  # one class for each row, if that is what it holds

    @property
    def rows(self) -> int:
        return self.sizes[0]


class Batches(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._parts: dict[Argument, list[BatchSample]] = defaultdict(list)
        self._inputs: list[BatchSample] = []
        self._sources: list[LoaderTensor] = []

    def after_batch(self, batch: Batch) -> None:
        found = [(slot, _sampled(tensor)) for slot, tensor in enumerate(batch.tensors) if _is_batched(tensor)]
        self._sources += [LoaderTensor(replace(batch, tensors=[]), slot, elements) for slot, elements in found]
        del self._sources[_REMEMBERED:-_REMEMBERED]

    def before_forward(self, forward: Forward) -> None:
        sites = ((Argument("input", forward.places, index), tensor) for index, tensor in enumerate(forward.inputs))
        self._inputs = [part for site, tensor in sites if forward.with_gradients and (part := self._part(site, tensor))]

    def after_forward(self, forward: Forward, outputs: list[torch.Tensor]) -> None:
        for part in self._inputs:
            self.pin(outputs, part)

    def after_call(self, call: TorchCall) -> None:
        if call.outputs and call.outputs[0].requires_grad:
            for index, target in enumerate(self._targets(call)):
                if part := self._part(Argument("target", call.places, index), target):
                    self.pin(call.outputs, part)

    def _targets(self, call: TorchCall) -> list[torch.Tensor]:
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

    def _part(self, site: Argument, tensor: torch.Tensor) -> BatchSample | None:
        if not _is_batched(tensor):
            return None
        elements, history = _sampled(tensor), self.scene.build.history(tensor)
        spread = tensor[:_ROWS].reshape(len(elements), -1).float().std(1, correction=0).cpu()
        source = next((each for each in reversed(self._sources) if torch.equal(each.elements, elements)), None)
        since = itertools.takewhile(lambda each: each is not source, reversed(self._sources))
        behind = source and sum(each.batch.loader is source.batch.loader and each.slot == source.slot for each in since)
        labels = _labels(tensor) if site.role == "target" else None
        made = history[-1] if history else None
        return BatchSample(site, tensor.shape[:2], elements, spread, made, source, behind or 0, labels)

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        for site, part in {part.site: part for part in self.pinned(nodes)}.items():
            self._parts[site].append(part)

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        series = [parts for parts in self._parts.values() if len(parts) > _FEWEST_REPEATS]
        otherwise = "No model's input was seen beside its targets." if len(self.scene.steps.steps) > 4 else TOO_FEW
        stale = list(self._stale(series))
        yield Watched("preprocessing", "each part of the batch is renewed", stale, len(series) > 1, otherwise)
        sizes = {size for parts in series if parts[0].site.role == "input" for size in parts[0].sizes}
        labelled = [parts for parts in series if parts[0].rows in sizes and all(p.labels is not None for p in parts)]
        found = [finding for parts in labelled if not stale and (finding := _unshuffled(parts))]
        otherwise = "No class labels were seen, one for each sample." if series else otherwise
        yield Watched("preprocessing", "the classes are mixed", found[:1], bool(labelled), otherwise)

    def _stale(self, series: list[list[BatchSample]]) -> Iterator[Finding]:
        stale = [
            parts
            for parts in series
            if _repeats(parts)
            and ((_is_data(parts[0]) and _is_data(parts[-2])) or max(part.behind for part in parts) > 1)
        ]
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


def _is_batched(tensor: torch.Tensor) -> bool:
    return bool(tensor.ndim and len(tensor) > 1 and tensor.numel()) and not (
        tensor.requires_grad or tensor.is_complex()
    )


def _sampled(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor[:_ROWS].reshape(min(len(tensor), _ROWS), -1)
    return rows[:, :: max(1, rows.shape[1] // _COLUMNS) | 1].to("cpu", torch.float32, copy=True).nan_to_num()


def _labels(target: torch.Tensor) -> torch.Tensor | None:
    rows = target.reshape(len(target), -1)
    is_binary = bool(((rows == 0) | (rows == 1)).all())
    if rows.shape[1] == 1 and (is_binary or not rows.is_floating_point()):
        return rows[:, 0].to("cpu", torch.int64, copy=True)
    return rows.long().argmax(1).cpu() if is_binary and bool((rows.sum(1) == 1).all()) else None


def _unshuffled(parts: list[BatchSample]) -> Finding | None:
    batches = [part.labels for part in parts if part.labels is not None and part.rows >= 4]
    if len(batches) <= _FEWEST_REPEATS:
        return None
    loader = next((part.source.batch for part in parts if part.source), None)
    labels = torch.cat(batches)
    if overall := _mixing(labels):
        within = statistics.fmean(map(_mixing, batches))
        rising = [bool(later.min() >= earlier.max()) for earlier, later in itertools.pairwise(batches)]
        is_sorted = overall * len(labels) >= 16 and (within < 0.35 * overall or statistics.fmean(rising) >= 0.7)
    else:  # the audit ended inside the first class; a GAN's constant targets come from no loader
        is_sorted = len(labels) >= 64 and loader is not None and isinstance(loader.loader.sampler, SequentialSampler)
    if not is_sorted:
        return None
    usual = statistics.median_low(len(batch.unique()) for batch in batches)
    return Finding(
        "shuffle",
        "warning",
        "preprocessing",
        f"The training data comes class by class: a batch of {len(batches[0])} usually holds "
        f"{usual} {'class' if usual == 1 else 'classes'}.",
        fix="Shuffle it for every epoch, with shuffle=True in the DataLoader or a random permutation of the indices.",
        confirmed=True,
        where=(*(loader.made_at[:2] if loader else ()), *parts[0].site.places),
    )


def _mixing(labels: torch.Tensor) -> float:
    """The chance that two of these labels differ."""
    counts = labels.unique(return_counts=True)[1]
    return 1 - int((counts * (counts - 1)).sum()) / (len(labels) * (len(labels) - 1))


def _belong(stale: BatchSample, moving: BatchSample) -> bool:
    """Whether two parts are of one batch. A generator's noise belongs with the real samples of its step."""
    is_noise = stale.made is not None and stale.made.action in ("randn", "rand", "normal")
    same_rows = max(stale.rows, moving.rows) % min(stale.rows, moving.rows) == 0
    if stale.site.role == "target":
        return (same_rows or stale.rows in moving.sizes) and moving.site.role == "input"
    return stale.rows == moving.rows and (moving.site.role == "target" or is_noise)


def _pairs(parts: list[BatchSample]) -> Iterator[tuple[BatchSample, BatchSample, int]]:
    """Consecutive passes, with the number of rows that both have: the last batch may be short."""
    for first, second in itertools.pairwise(parts):
        if first.elements.shape[1] == second.elements.shape[1]:
            yield first, second, min(len(first.elements), len(second.elements))


def _repeats(parts: list[BatchSample]) -> bool:
    # Not all: a part taken once an epoch changes between epochs.
    same = sum(torch.equal(first.elements[:rows], second.elements[:rows]) for first, second, rows in _pairs(parts))
    return same >= max(_FEWEST_REPEATS, 0.6 * (len(parts) - 1))


def _is_renewed(parts: list[BatchSample]) -> bool:
    """Whether each pass has other samples, as against the same ones augmented."""
    if all(part.source for part in parts) and not _repeats(parts):
        return True
    if any(first.elements.shape[1] != second.elements.shape[1] for first, second in itertools.pairwise(parts)):
        return True
    elements = [_likeness(first.elements[:rows], second.elements[:rows]) for first, second, rows in _pairs(parts)]
    spreads = [_likeness(first.spread[:rows], second.spread[:rows]) for first, second, rows in _pairs(parts)]
    return not _repeats(parts) and statistics.median(elements) < 0.4 and statistics.median(spreads) < 0.8


def _likeness(first: torch.Tensor, second: torch.Tensor) -> float:
    first, second = first - first.mean(0), second - second.mean(0)
    return float((first * second).sum() / (first.norm() * second.norm()).clamp(min=1e-20))


def _is_data(part: BatchSample) -> bool:
    """Some things repeat by design: a GAN's ones and zeros, a contrastive loss's arange, a causal mask."""
    elements = part.elements
    if any(torch.equal(elements[period:], elements[:-period]) for period in range(1, len(elements) // 2 + 1)):
        return False
    if elements.shape[1] > 1:
        return not (len(elements) == min(elements.shape[1], _ROWS) and len(elements.unique()) <= 2)
    labels, steps = elements[:, 0], elements[:, 0].diff()
    is_sorted = bool((steps >= 0).all() or (steps <= 0).all())
    each_once = len(labels.unique()) == len(labels) and bool(
        (labels == labels.round()).all() and labels.max() < part.rows
    )
    return not is_sorted and not each_once
