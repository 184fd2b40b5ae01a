"""Which of the port's losses is which of the reference's, and how the port's batch follows from the reference's."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from portproof.errors import UserError
from portproof.frontends.script.history import History, RecordedPhase

# What one script's loader may give that the other's model works out for itself.
_DERIVATIONS: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = (
    lambda x: x,
    lambda x: x != 0,
    lambda x: x == 0,
    lambda x: (x != 0).flatten(1).sum(1) if x.dim() > 1 else x,
)


@dataclass(frozen=True)
class Form:
    """How the port holds one of the reference's tensors."""

    source: int  # its position among the reference's slots
    axes: tuple[int, ...]  # the order in which the port has its axes
    shape: tuple[int, ...] | None = None  # of a sample, if the port reshapes it too
    classes: int = 0  # the port has indices for the reference's one-hot rows if negative, and the reverse if positive
    fits: bool = True  # false if a sample has other sizes on the two sides
    ignored: int = 0  # the negative label with which the port marks padding, where the reference has 0
    padded_as: int | None = None  # the port's input whose zeros are that padding, if the labels' own are not

    def for_port(self, tensor: torch.Tensor) -> torch.Tensor:
        """From a tensor whose axes are in the port's order already."""
        if self.classes:
            tensor = tensor.argmax(-1) if self.classes < 0 else torch.nn.functional.one_hot(tensor.long(), self.classes)
        return tensor if self.shape is None else tensor.reshape(len(tensor), *self.shape)

    def comparable(self, port: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """A batch of the port's in the layout of one of the reference's, with indices for one-hot rows."""
        port = port.argmax(-1) if self.classes > 0 else np.maximum(port, 0) if self.ignored else port
        if self.shape is None:
            return port.transpose(np.argsort(self.axes[: port.ndim]))
        shape = [reference.shape[axis] for axis in self.axes[: reference.ndim]]
        fits = math.prod(shape[1:]) == math.prod(port.shape[1:])
        return port.reshape(len(port), *shape[1:]).transpose(np.argsort(self.axes[: len(shape)])) if fits else port


@dataclass(frozen=True)
class Derived:
    """A tensor of the port's batch that follows from another of them."""

    source: int  # among the port's slots
    derive: Callable[[torch.Tensor], torch.Tensor]
    repeats: int = 1  # it covers all the batches of one update


@dataclass(frozen=True, eq=False)
class PhasePair:
    port: RecordedPhase
    reference: RecordedPhase
    forms: Mapping[int, Form]  # by the position of the port's slot
    derived: Mapping[int, Derived]


def paired(port: History, reference: History) -> list[PhasePair]:
    """In the reference's order."""
    if len(port.phases) != len(reference.phases):
        raise UserError(
            f"In its first {len(reference.order)} steps the reference minimises {len(reference.phases)} losses apart, "
            f"and the port {len(port.phases)}, so their steps can't be paired. If one side adds up losses that the "
            "other minimises apart, compare them as functions: `portproof init` writes the files."
        )
    likeness = [[_likeness(theirs.sizes, ours.sizes) for ours in port.phases] for theirs in reference.phases]
    chosen = linear_sum_assignment(np.array(likeness) + 1e-6 * np.eye(len(likeness)), maximize=True)[1]
    return [_pair(port.phases[at], theirs) for at, theirs in zip(chosen, reference.phases, strict=True)]


def _likeness(first: Sequence[int], second: Sequence[int]) -> float:
    shared = (Counter(first) & Counter(second)).total() / max(len(first), len(second), 1)
    return shared + min(sum(first), sum(second)) / max(sum(first), sum(second), 1)


def _pair(port: RecordedPhase, reference: RecordedPhase) -> PhasePair:
    options = [
        (_misfit(port, at, reference, form), at, form)
        for at, ours in enumerate(port.slots)
        for source, theirs in enumerate(reference.slots)
        for form in itertools.islice(_forms(ours.first, theirs.first, source, _is_time_major(port, at)), 1)
        if form.fits or (ours.is_target, ours.meets) == (theirs.is_target, theirs.meets) or len(reference.slots) < 3
        if ours.is_state == theirs.is_state and (form.fits or ours.is_target == theirs.is_target)
    ]
    forms: dict[int, Form] = {}
    for _, at, form in sorted(options, key=lambda option: (option[0], option[1], option[2].source)):
        is_taken = at in forms or any(each.source == form.source for each in forms.values())
        # One side's mask may mark what the other's leaves out, so a mask is made from the batch if it can be.
        is_alike = port.slots[at].is_target == reference.slots[form.source].is_target
        if not is_taken and not _derived(port, at, forms, _DERIVATIONS[is_alike:]):
            forms[at] = _with_padding(form, port, at, reference)
    derived = {at: found for at in range(len(port.slots)) if at not in forms and (found := _derived(port, at, forms))}
    if port.irregular and any(form.classes < 0 and _is_mixed(reference, form.source) for form in forms.values()):
        raise UserError(
            "The reference mixes its labels, and the port takes class numbers and weighs its loss anew in each step, "
            "so the two can't be given the same batch. Mix one-hot labels in the port: cross_entropy takes them too."
        )
    return PhasePair(port, reference, dict(sorted(forms.items())), derived)


def _is_mixed(phase: RecordedPhase, at: int) -> bool:
    """Whether its rows hold more than a class. Smoothed labels do not: they all have one height."""
    return bool(
        np.ptp(np.concatenate([np.asarray(each[at]).max(-1).ravel() for each in phase.training.batches])) > 1e-3
    )


def _is_time_major(phase: RecordedPhase, at: int) -> bool:
    """Batches come in one size or two, and padded sequences in many."""
    sizes = [len(set(axis)) for axis in zip(*phase.shapes(at), strict=False)]
    return len(sizes) > 1 and sizes[0] > 2 >= sizes[1]


def _with_padding(form: Form, port: RecordedPhase, at: int, reference: RecordedPhase) -> Form:
    batches: Any = port.training.batches
    if not port.slots[at].is_target or port.slots[at].first.dtype.kind != "i":
        return form
    marks = {int(mark) for batch in batches for mark in np.unique(batch[at]) if mark < 0}
    if marks not in ({-1}, {-100}) or any(np.min(batch[form.source]) < 0 for batch in reference.training.batches):  # type: ignore[arg-type]
        return form
    inputs = (each for each, slot in enumerate(port.slots) if not slot.is_target)
    alike = [each for each in inputs if all(np.array_equal(batch[each] == 0, batch[at] < 0) for batch in batches)]
    # Otherwise the classes may merely be numbered from -1.
    is_padding = alike or marks == {-100}
    return replace(form, ignored=marks.pop(), padded_as=next(iter(alike), None)) if is_padding else form


def _misfit(ours: RecordedPhase, at: int, theirs: RecordedPhase, form: Form) -> tuple[int, ...]:
    own, other = ours.slots[at], theirs.slots[form.source]
    port, reference = _elements(ours, at, form.classes > 0), _elements(theirs, form.source, form.classes < 0)
    is_whole = [bool((each == np.round(each)).all()) for each in (port, reference)]
    gap = abs(port.mean() - reference.mean()) + abs(port.std() - reference.std())
    # Coarse, so that chance does not overrule the order of two targets that are distributed alike.
    apart = min(4, 2 * gap / (max(port.std(), reference.std()) or 1)) if own.is_target else 0
    same_type = (own.first.dtype.kind == "f") == (other.first.dtype.kind == "f")
    return (
        own.is_target != other.is_target, own.meets != other.meets, not form.fits,
        len(ours.slots[0].first) not in own.first.shape[:2], is_whole[0] != is_whole[1], int(apart), not same_type,
    )  # fmt: skip


def _elements(phase: RecordedPhase, at: int, is_one_hot: bool) -> np.ndarray:
    """Some of each batch's, with 0 for an ignored label."""
    batches: Any = [batch[at] for batch in phase.training.batches]
    values = np.concatenate([(each.argmax(-1) if is_one_hot else each).ravel()[:4096] for each in batches])
    return np.nan_to_num(np.where(values == -100, 0, values).astype(np.float64))


def _forms(port: np.ndarray, reference: np.ndarray, source: int, is_time_major: bool) -> Iterator[Form]:
    """The likeliest first."""
    rank, ours, theirs = reference.ndim, port.shape[1:], reference.shape[1:]
    plain = tuple(range(rank))
    if is_time_major and port.ndim == rank and ours[1:] == theirs[1:]:
        yield Form(source, (1, 0, *plain[2:]))
    orders = list(dict.fromkeys([plain, (0, rank - 1, *plain[1:-1]) if rank > 2 else plain]))
    for axes in orders:
        if ours == tuple(reference.shape[axis] for axis in axes[1:]):
            yield Form(source, axes)
    if rank > 1 and port.shape[:2] == reference.shape[1::-1] and ours[1:] == theirs[1:]:
        yield Form(source, (1, 0, *plain[2:]))
    for axes in orders:
        if _squeezed(ours) == _squeezed([reference.shape[axis] for axis in axes[1:]]):
            yield Form(source, axes, ours)
    if _is_one_hot(reference) and _squeezed(ours) == _squeezed(theirs[:-1]):
        yield Form(source, plain, ours, -theirs[-1])
    if _is_one_hot(port) and _squeezed(theirs) == _squeezed(ours[:-1]):
        yield Form(source, plain, ours, ours[-1])
    if math.prod(ours) == math.prod(theirs):
        yield Form(source, plain, ours)
    if port.ndim == rank > 1 and (port.dtype.kind == "f") == (reference.dtype.kind == "f"):
        is_turned = rank > 2 and port.shape[1] == reference.shape[-1] != port.shape[-1]
        yield Form(source, orders[-1] if is_turned else plain, fits=False)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_one_hot(array: np.ndarray) -> bool:
    is_table = array.ndim > 1 and array.shape[-1] > 1
    return is_table and array.min() >= 0 and np.allclose(array.sum(-1), 1, atol=1e-3) and array.max(-1).min() > 0.5


def _derived(
    port: RecordedPhase, at: int, forms: Mapping[int, Form], ways: Sequence[Callable[..., torch.Tensor]] = _DERIVATIONS
) -> Derived | None:
    """By the port's own batches."""
    batches = [[torch.tensor(each) for each in batch] for batch in port.training.batches[:: port.repeats][:8]]
    for source, derive in itertools.product(forms, ways):
        repeats = max(len(batches[0][at]) // len(batches[0][source]), 1)
        made = [(derive(batch[source]), batch[at][: len(batch[source])]) for batch in batches]
        if repeats in (1, port.repeats) and all(a.shape == b.shape and a.to(b.dtype).equal(b) for a, b in made):
            return Derived(source, derive, repeats)
    return None
