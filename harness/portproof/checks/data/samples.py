"""One tensor of both sides' batches as two sets of samples, in one layout, and what can be measured of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from portproof.checks.two_samples import Neighbours, apart, distances, neighbours, projected
from portproof.frontends.script.history import RecordedBatches
from portproof.frontends.script.pairing import Form
from portproof_shared.survey import statistics

# Of a picture's contrast: two JPEG decoders, or a resize in bytes and one in floats, differ by less.
_PICTURES, _NUMBERS = 0.04, 2e-3
_UNLIKELY = 1e-5


@dataclass(frozen=True, eq=False)
class Samples:
    """One side's, in the order in which they came. Shorter ones are padded with zeros."""

    values: np.ndarray
    is_whole_set: bool = False  # known to hold every sample, even if none came twice

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """Equal for equal samples."""
        known: dict[bytes, int] = {}
        return np.array([known.setdefault(sample.tobytes(), len(known)) for sample in self.values])

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.ids)

    @functools.cached_property
    def distinct(self) -> np.ndarray:
        return self.values[np.unique(self.ids, return_index=True)[1]]

    @property
    def recur(self) -> bool:
        """Whether the script keeps giving the same ones, so that few can have gone unseen."""
        return self.is_whole_set or (self.counts == 1).sum() < 0.1 * len(self.values)

    @property
    def is_exhaustive(self) -> bool:
        """Whether it goes through its set in epochs, so that none can have."""
        return self.is_whole_set or (self.counts.min() >= 2 and np.ptp(self.counts) <= 1)

    def period(self) -> int | None:
        """After how many samples the same order comes again, if it does."""
        ids = self.ids
        for period in np.flatnonzero(ids == ids[0])[1:]:
            surprise = (len(ids) - period) * -math.log(self.counts.max() / len(ids))
            if surprise > -2 * math.log(_UNLIKELY) and np.array_equal(ids[period:], ids[:-period]):
                return int(period)
        return None


@dataclass(frozen=True, eq=False)
class Both:
    port: Samples
    reference: Samples
    seed: int

    @property
    def is_picture(self) -> bool:
        shape = self.reference.values.shape
        return len(shape) in (3, 4) and min(shape[1:3]) >= 6 and (len(shape) == 3 or shape[3] <= 4)

    @functools.cached_property
    def size(self) -> float:
        """How far a typical sample is from the mean one."""
        values = self.reference.values[:256].astype(np.float64)
        return float(np.sqrt(np.square(values - values.mean(axis=0)).sum() / len(values))) or 1.0

    @functools.cached_property
    def tolerance(self) -> float:
        if (
            self.is_picture
            and np.ptp(self.reference.values[:64]) > 0
            and len(np.unique(self.reference.values[:64])) > 2
        ):
            return _PICTURES * self.size
        is_whole = all((side.values[:64] % 1 == 0).all() for side in (self.port, self.reference))
        return 0.25 if is_whole else _NUMBERS * self.size

    @functools.cached_property
    def joined(self) -> Neighbours:
        return neighbours(self.port.values, self.reference.values, self.tolerance, self.seed)

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        """Between the port's distinct samples and the reference's."""
        return distances(projected(self.port.distinct), projected(self.reference.distinct))

    @functools.cached_property
    def matches(self) -> tuple[np.ndarray, np.ndarray]:
        """The samples that both sides have, as each has them."""
        found = self.gaps.min(axis=1) <= self.tolerance
        return self.port.distinct[found], self.reference.distinct[self.gaps.argmin(axis=1)[found]]

    @functools.cached_property
    def unshared(self) -> tuple[np.ndarray, np.ndarray]:
        """The samples of the port's, and of the reference's, that the other side would have shown if it had them."""
        found = []
        for own, other, axis in ((self.port, self.reference, 1), (self.reference, self.port, 0)):
            expected = own.counts * len(other.values) / len(own.values)
            is_certain = other.is_exhaustive | (own.recur & (expected > math.log(len(own.counts) / _UNLIKELY)))
            found.append(own.distinct[(self.gaps.min(axis=axis) > self.tolerance) & is_certain])
        return found[0], found[1]

    @functools.cached_property
    def differ(self) -> bool:
        return any(map(len, self.unshared)) or self.joined.differ() or self.have_other_statistics

    @functools.cached_property
    def have_other_statistics(self) -> bool:
        """Each picture's mean, contrast and roughness, which brightness, zoom and blur move."""
        if not self.is_picture:
            return False
        ours, theirs = (
            np.array([statistics(each)[:3] for each in side.values]) for side in (self.port, self.reference)
        )
        return apart(ours, theirs, _PICTURES * np.median(theirs[:, 1]))

    def with_port(self, values: np.ndarray) -> Both:
        return Both(Samples(np.ascontiguousarray(values), self.port.is_whole_set), self.reference, self.seed)


def both_sides(
    port: RecordedBatches, reference: RecordedBatches, at: int, form: Form, seed: int, is_padded: bool
) -> Both | None:
    """None if a side has no such tensor. The two may differ in the shape of a sample."""
    ours: list[Any] = [batch[at] for batch in port.batches]
    theirs: list[Any] = [batch[form.source] for batch in reference.batches]
    if not ours or not theirs or any(each is None for each in (*ours, *theirs)):
        return None
    references = [each.argmax(-1) if form.classes < 0 else each for each in theirs]
    ports = [form.comparable(each, references[0]) for each in ours]
    shapes = [{each.shape[1:] for each in side} for side in (ports, references)]
    is_padded |= any(len(each) > 1 for each in shapes)
    varies = is_padded and len({len(shape) for each in shapes for shape in each}) == 1
    widest = tuple(np.max([*shapes[0], *shapes[1]], axis=0)) if varies else None
    return Both(Samples(_stacked(ports, widest)), Samples(_stacked(references, widest)), seed)


def _stacked(batches: Sequence[np.ndarray], shape: Sequence[int] | None) -> np.ndarray:
    if shape is not None:
        batches = [
            np.pad(each, [(0, 0), *((0, gap) for gap in np.subtract(shape, each.shape[1:]))]) for each in batches
        ]
    return np.concatenate(batches).astype(np.float32) + np.float32(0)  # -0 and 0 have other bytes


def is_steady(samples: Samples, tolerance: float, seed: int) -> bool:
    """Whether its first half is like its second, so that it may stand for the whole data set."""
    half = len(samples.values) // 2
    return not neighbours(samples.values[:half], samples.values[half:], tolerance, seed).differ()


def agreement(inputs: Both, others: Both) -> tuple[float, float] | None:
    """Where the two sides pair a sample with different things: how often neighbours on one side, and neighbours across
    the sides, have the same other tensor. None where they pair alike."""
    joined = inputs.joined
    counts = int(joined.is_first.sum()), int((~joined.is_first).sum())
    pool = np.concatenate(
        [projected(side.values[:count]) for side, count in zip((others.port, others.reference), counts, strict=True)]
    )
    samples = np.concatenate(
        [projected(side.values[:count]) for side, count in zip((inputs.port, inputs.reference), counts, strict=True)]
    )
    same = np.linalg.norm(pool - pool[joined.nearest], axis=1) <= others.tolerance
    is_twin = np.linalg.norm(samples - samples[joined.nearest], axis=1) <= inputs.tolerance
    # Equal samples say more than neighbours do, where there are enough of them.
    counted = is_twin if (is_twin & joined.is_across).sum() >= 8 else np.ones_like(is_twin)
    across = same[counted & joined.is_across]
    rates = [same[counted & ~joined.is_across & (joined.is_first == side)] for side in (True, False)]
    if counted is is_twin and len(across) and all(each.all() for each in rates):
        # Within each side a sample has one label. If it came only once, the labels must also have some variety.
        is_function = any(map(len, rates)) or across.mean() < 0.5
        return (1.0, float(across.mean())) if is_function and not across.all() else None
    for within in (each for each in rates if len(each) and len(across)):
        # Two samples that are each other's neighbours are counted twice.
        spread = math.sqrt(0.25 * 2 * (1 / len(within) + 1 / len(across)))
        if within.mean() - across.mean() > 4.5 * spread:
            return float(within.mean()), float(across.mean())
    return None
