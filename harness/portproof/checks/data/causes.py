"""Why two sides' samples differ. A cause is confirmed if undoing it on the port's samples makes them agree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from portproof.checks.data.samples import Both, Samples
from portproof.checks.two_samples import distances, neighbours, projected
from portproof.report.text import counted

_SLIGHT = 4e-3  # of the samples' deviation: a scale or an offset that is off by less is rounding
_FLIPS = {"left to right": 2, "upside down": 1}


@dataclass(frozen=True)
class Reason:
    cause: str
    message: str
    fix: str
    topic: str  # which of the port's lines to look at; see lines.py
    mended: Both | None = None
    scaling: tuple[np.ndarray, np.ndarray] | None = field(
        default=None, compare=False
    )  # the gain and offset that undo it


def by_undoing(both: Both) -> list[Reason]:
    """The fewest changes of form that make the port's samples the reference's."""
    for scales in (False, True):
        for reasons, values in _rearranged(both):
            trial = both.with_port(values) if reasons else both
            found = [*reasons, *_rescaled(trial)] if scales else reasons
            mended = (found[-1].mended or trial) if found else both
            if len(found) == len(reasons) + scales and not mended.differ:
                return [Reason(each.cause, each.message, each.fix, each.topic, mended, each.scaling) for each in found]
    return list(_standardised(both))


def _standardised(both: Both) -> Iterator[Reason]:
    """One side scales each sample by its own moments, which no single gain undoes."""
    rows = [side.values.reshape(len(side.values), -1) for side in (both.port, both.reference)]
    does = [np.ptp(each.std(1)) < 0.02 * each.std() and np.ptp(each.mean(1)) < 0.02 * each.std() for each in rows]
    if does[0] == does[1] or rows[0].shape[1] < 16:
        return
    scaled = [(each - each.mean(1, keepdims=True)) / (each.std(1, keepdims=True) + 1e-12) for each in rows]
    sides = zip((both.port, both.reference), scaled, strict=True)
    ours, theirs = (replace(side, values=each.reshape(side.values.shape)) for side, each in sides)
    if not (mended := Both(ours, theirs, both.seed)).differ:
        message = f"Only the {'port' if does[0] else 'reference'} scales each sample by its own mean and deviation."
        fix = (
            "Scale all samples alike, as the reference does."
            if does[0]
            else "Use (x - x.mean()) / x.std() on each sample."
        )
        yield Reason("value-range", message, fix, "scaling", mended)


def _rearranged(both: Both) -> Iterator[tuple[list[Reason], np.ndarray]]:
    values = both.port.values
    yield [], values
    if not both.is_picture:
        return
    if values.shape[3:] == (3,):
        fix = "Reverse the channels where the picture is read. OpenCV gives BGR; Pillow and TensorFlow give RGB."
        yield (
            [Reason("channel-order", "The port's pictures have their channels reversed.", fix, "channels")],
            values[..., ::-1],
        )
    turns = {f"flipped {name}": np.flip(values, axis) for name, axis in _FLIPS.items()}
    turns |= {"transposed": values.swapaxes(1, 2)} if values.shape[1] == values.shape[2] else {}
    for name, turned in turns.items():
        yield (
            [Reason("orientation", f"The port's pictures are {name}.", "Keep the reference's orientation.", "flips")],
            turned,
        )


def _rescaled(both: Both) -> Iterator[Reason]:
    """By the moments, and then by the samples that those bring together."""
    if (
        both.tolerance == 0.25
        and not both.is_picture
        and both.reference.values.ndim < 3
        and both.reference.recur != both.port.recur
    ):
        return
    sets = [
        side.distinct if both.port.recur and both.reference.recur else side.values
        for side in (both.port, both.reference)
    ]
    gain, offset = _fit(both, *sets)
    trial = both.with_port(both.port.values * gain + offset)
    nearest = trial.gaps.min(axis=1)
    close = nearest <= max(np.quantile(nearest, 0.1), 0) * 1.5 + trial.tolerance
    if len(both.port.distinct) == len(nearest) and nearest[close].max() < 0.25 * both.size:
        gain, offset = _fit(both, both.port.distinct[close], both.reference.distinct[trial.gaps.argmin(axis=1)[close]])
    if reason := _scaling(both, gain, offset):
        yield _as_decoders(reason, gain, offset) or reason


def _as_decoders(reason: Reason, gain: np.ndarray, offset: np.ndarray) -> Reason | None:
    """TensorFlow's fast JPEG decoder is a grey level darker, and noisy. A wrong constant leaves no noise."""
    if reason.mended is None or not reason.mended.is_picture or not len(reason.mended.matches[0]):
        return None
    ours, theirs = reason.mended.matches
    level = np.ptp(theirs) / 255
    shift = float(np.abs(offset + (gain - 1) * theirs.mean()).max() / level)
    if np.abs(gain - 1).max() > 5e-3 or shift > 2 or np.abs(ours - theirs).mean() < 0.3 * level:
        return None
    message = f"The pictures differ by slight noise and by {shift:.1f} grey levels, as two JPEG decoders' do."
    return Reason("framework", message, "To match exactly, store the pictures as PNG.", "channels", reason.mended)


def slight_scaling(both: Both) -> Reason | None:
    """Samples that match may still be scaled a little differently, as by 256 for 255."""
    ours, theirs = both.matches
    if len(ours) < 4 or not both.is_picture:
        return None
    gain, offset = _fit(both, ours, theirs)
    left, before = (np.abs(each - theirs).mean() for each in (ours * gain + offset, ours))
    return _scaling(both, gain, offset) if left < 0.1 * before else None


def _fit(both: Both, ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each channel of a picture or a signal, or each feature of a row."""
    by_last = ours.ndim == 4 or (both.tolerance != 0.25 and ours.shape[-1] <= {2: 64, 3: 16}.get(ours.ndim, 0))
    axes = tuple(range(ours.ndim - by_last))
    spread = ours.std(axes, np.float64)
    gain = np.where(spread > 0, theirs.std(axes, np.float64) / np.where(spread > 0, spread, 1), 1)
    return gain.astype(np.float32), (theirs.mean(axes, np.float64) - gain * ours.mean(axes, np.float64)).astype(
        np.float32
    )


def _scaling(both: Both, gain: np.ndarray, offset: np.ndarray) -> Reason | None:
    values = both.port.values
    moved = np.sqrt(np.square(values[:64] * gain + offset - values[:64]).mean())
    if moved <= _SLIGHT * both.reference.values[:64].std():
        return None
    ranges = [f"{side.values.min():.3g} to {side.values.max():.3g}" for side in (both.port, both.reference)]
    message = f"The port's values run from {ranges[0]}, and the reference's from {ranges[1]}."
    fix = f"Scale as the reference does: its values are the port's times {listed(gain)}, plus {listed(offset)}."
    return Reason("value-range", message, fix, "scaling", both.with_port(values * gain + offset), (gain, offset))


def listed(values: np.ndarray) -> str:
    texts = [f"{value if abs(value) > 1e-4 else 0:.4g}" for value in np.ravel(values)]
    return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts[:6])}{', ...' * (len(texts) > 6)})"


def by_content(both: Both, same_epochs: bool | None) -> Reason:
    """`same_epochs`: whether an epoch has as many samples on both sides, if that is known."""
    port, reference = both.port, both.reference
    sizes = [counted(len(side.distinct), "distinct sample") for side in (port, reference)]
    seen = f"In {len(port.values)} the port gave {sizes[0]}; in {len(reference.values)} the reference gave {sizes[1]}."
    tested = [_flips(side, both) for side in (port, reference)] if both.is_picture else [{}, {}]
    shared = len(both.matches[0])
    flips = [[name for name, does in each.items() if does and all(name in side for side in tested)] for each in tested]
    if flips[0] != flips[1] and (shared or not (port.recur and reference.recur)):
        does = [f"flips pictures {' and '.join(each)} at random" if each else "does not" for each in flips]
        does[0] = does[0] if flips[0] else "does not flip pictures"
        return Reason(
            "augmentation", f"The port {does[0]}; the reference {does[1]}.", "Flip as the reference does.", "flips"
        )
    if (port.recur and reference.recur) or same_epochs is False or (same_epochs is None and not both.is_picture):
        lacking = [int((both.gaps.min(axis=axis) > both.tolerance).sum()) for axis in (1, 0)]
        told = f"{lacking[0]} of the port's are not among the reference's, and {lacking[1]} the other way round."
        told = "They have none in common." if not shared else told if any(lacking) else "Some come more often."
        return Reason(
            "dataset",
            f"The two sides have other samples. {seen} {told}",
            "Read the reference's files, and split them as it does.",
            "files",
        )
    if port.recur != reference.recur:
        fixed, random = ("port", "reference") if port.recur else ("reference", "port")
        message = f"The {random} changes its samples at random, and the {fixed} does so less or not at all. {seen}"
        return Reason("augmentation", message, "Augment as the reference does, and only where it does.", "crops")
    sign = f"a sample's nearest neighbour is on its own side {both.joined.excess:.0%} more often than by chance"
    sign = sign if both.joined.differ() else "their brightness, contrast or sharpness differs"
    message = f"The two sides' random samples are distributed differently: {sign}."
    return Reason("augmentation", message, "Draw from the reference's ranges, with its probabilities.", "crops")


def _flips(samples: Samples, both: Both) -> dict[str, bool]:
    """Whether a side's samples are distributed as before under each flip, where that is clear."""
    half, found = len(samples.values) // 2, {}
    for name, axis in _FLIPS.items():
        if samples.recur:
            plain, flipped = (projected(each) for each in (samples.distinct, np.flip(samples.distinct, axis)))
            found[name] = bool(np.median(distances(flipped, plain).min(axis=1)) <= both.tolerance)
            continue
        excess = neighbours(
            samples.values[:half], np.flip(samples.values[half:], axis), both.tolerance, both.seed
        ).excess
        found |= {} if 0.04 < excess < 0.12 else {name: excess <= 0.04}
    return found
