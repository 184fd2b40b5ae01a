"""Relations between two arrays of any kind: audio, tokens, features, and images that the probes did not explain."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from portproof.checks.preprocessing.agreement import Agreement, relative_error
from portproof.checks.preprocessing.difference import Floor, PipelineDifference, by, listed

MAX_SHIFT = 8


@dataclass(frozen=True)
class Edit:
    """A change to the port's array. It returns both arrays, as a shift compares only their overlap."""

    cause: str
    message: str
    fix: str
    apply: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    floor: Floor | None = None


Trial = tuple[list[Edit], tuple[np.ndarray, np.ndarray]]


def explain_arrays(
    port: np.ndarray, reference: np.ndarray, agreement: Agreement, name: str
) -> list[PipelineDifference]:
    """The fewest edits that make the port's array the reference's: a move, a change of values, or one of each."""
    error = relative_error(port, reference)
    if not np.isfinite(port).all() and np.isfinite(reference).all():
        message = f"For {name}, the port's preprocess() returns values that are not finite."
        return [
            PipelineDifference("non-finite", message, "Guard the division or logarithm as the reference does.", True)
        ]
    finite = np.isfinite(port).all() and np.isfinite(reference).all()
    if finite and (found := _first_that_holds(_trials(port, reference), agreement, name, error)):
        return found
    if port.shape != reference.shape:
        message = f"For {name}, the port gives {by(port.shape)} and the reference {by(reference.shape)}."
    else:
        gap = np.abs(port.astype(np.float64) - reference)
        worst = tuple(int(index) for index in np.unravel_index(gap.argmax(), gap.shape))
        message = (
            f"For {name}, {np.mean(~np.isclose(port, reference, rtol=1e-3)):.0%} of the values differ; at {worst} "
            f"the port has {port[worst]:.5g} and the reference {reference[worst]:.5g}."
        )
    return [
        PipelineDifference("unexplained", message, "Compare the two functions step by step on this file.", error=error)
    ]


def explain_values(
    port: np.ndarray, reference: np.ndarray, agreement: Agreement, name: str
) -> list[PipelineDifference]:
    """One change of values that makes the port's array the reference's, if there is one."""
    changes = _value_changes(port, reference) if np.isfinite(port).all() and np.isfinite(reference).all() else ()
    trials = (([change], change.apply(port, reference)) for change in changes)
    return _first_that_holds(trials, agreement, name, relative_error(port, reference))


def _first_that_holds(
    trials: Iterator[Trial], agreement: Agreement, name: str, error: float | None
) -> list[PipelineDifference]:
    for edits, after in trials:
        if agreement.holds(*after):
            errors = error, relative_error(*after)
            return [
                PipelineDifference(
                    each.cause, f"For {name}, {each.message}", each.fix, True, "", "", *errors, floor=each.floor
                )
                for each in edits
            ]
    return []


def _trials(port: np.ndarray, reference: np.ndarray) -> Iterator[Trial]:
    moved = [([move], move.apply(port, reference)) for move in _moves(port, reference)]
    moved = [(edits, pair) for edits, pair in moved if pair[0].shape == pair[1].shape and np.ptp(pair[1] * 1.0) > 0]
    yield from moved
    for edits, pair in [([], (port, reference))] * (port.shape == reference.shape) + moved:
        for change in _value_changes(*pair):
            yield [*edits, change], change.apply(*pair)


def _moves(port: np.ndarray, reference: np.ndarray) -> Iterator[Edit]:
    def edit(cause: str, message: str, fix: str, move: Callable[[np.ndarray], np.ndarray]) -> Edit:
        return Edit(cause, message, fix, lambda ours, theirs: (move(ours), theirs))

    if port.squeeze().shape == reference.squeeze().shape and port.shape != reference.shape:
        message = f"the port gives {by(port.shape)} where the model takes {by(reference.shape)}."
        yield edit("layout", message, "Return one sample, with no batch axis.", lambda x: x.reshape(reference.shape))
    if port.ndim != reference.ndim or port.ndim > 4:
        return
    for axes in list(itertools.permutations(range(port.ndim)))[1:]:
        for flipped in (None, *range(port.ndim)):
            flip = "" if flipped is None else f", then reverse axis {flipped}"
            fix = f"Permute the axes by {axes}{flip}, in the reference's layout."
            if np.transpose(port, axes).shape == reference.shape:
                move = _turner(axes, () if flipped is None else (flipped,))
                yield edit("orientation", "the port's array is transposed or rotated.", fix, move)
    if port.shape == reference.shape and port.ndim > 1:
        for axis in (axis for axis, length in enumerate(port.shape) if 1 < length <= 4):
            for order in list(itertools.permutations(range(port.shape[axis])))[1:]:
                fix = f"Take the port's channels in the order {list(order)}."
                yield edit("channel-order", "the port's channels are in another order.", fix, _picker(order, axis))
    for count in (1, 2):
        for flips in itertools.combinations(range(port.ndim), count):
            message = f"the port's array is reversed along axis {' and '.join(map(str, flips))} of the reference's."
            yield edit("orientation", message, "Keep the reference's direction.", _turner(None, flips))
    yield from _shifts(port, reference)


def _turner(axes: tuple[int, ...] | None, flips: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda array: np.flip(array if axes is None else array.transpose(axes), flips)


def _picker(order: tuple[int, ...], axis: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda array: array.take(order, axis)


def _shifts(port: np.ndarray, reference: np.ndarray) -> Iterator[Edit]:
    for axis, (ours, theirs) in enumerate(zip(port.shape, reference.shape, strict=True)):
        if np.delete(port.shape, axis).tolist() != np.delete(reference.shape, axis).tolist() or theirs <= 4:
            continue
        shifts = [0, (ours - theirs) // 2, ours - theirs, _best_lag(port, reference, axis)]
        for shift in dict.fromkeys([*shifts, *range(-MAX_SHIFT, MAX_SHIFT + 1)]):
            overlap = min(ours - max(shift, 0), theirs - max(-shift, 0))
            if overlap >= max(4, min(ours, theirs) // 4) and (shift or ours != theirs):
                message = (
                    f"the port has {ours} entries along axis {axis} and the reference {theirs}; "
                    f"the port's entry {max(shift, 0)} is the reference's entry {max(-shift, 0)}."
                )
                fix = "Crop, pad and frame as the reference does. torch.stft centres its frames unless center=False."
                yield Edit("crop", message, fix, _overlap(axis, shift, overlap))


def _overlap(axis: int, shift: int, length: int) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    index = np.arange(length)
    return lambda ours, theirs: (ours.take(index + max(shift, 0), axis), theirs.take(index + max(-shift, 0), axis))


def _best_lag(port: np.ndarray, reference: np.ndarray, axis: int) -> int:
    length = port.shape[axis] + reference.shape[axis]
    ours, theirs = (
        np.fft.rfft(np.moveaxis(x - x.mean(), axis, 0), length, axis=0) for x in (port * 1.0, reference * 1.0)
    )
    lag = int(np.fft.irfft(ours * theirs.conj(), length, axis=0).reshape(length, -1).sum(axis=1).argmax())
    return lag if lag < port.shape[axis] else lag - length


def _value_changes(port: np.ndarray, reference: np.ndarray) -> Iterator[Edit]:
    def edit(message: str, fix: str, changed: np.ndarray) -> Edit:
        if reference.dtype.kind != "f":
            changed = np.round(changed, 6)
        return Edit("value-range", message, fix, lambda _, theirs: (changed, theirs))

    ours, theirs = port.astype(np.float64), reference.astype(np.float64)
    # One scale and offset, then one for each channel or feature, while enough values remain to test them.
    for kept in (None, *range(ours.ndim)[::-1]):
        over = tuple(axis for axis in range(ours.ndim) if axis != kept)
        if np.prod([ours.shape[axis] for axis in over]) >= (3 if kept is None else 8):
            centred = ours - ours.mean(over, keepdims=True)
            spread = np.square(centred).sum(over, keepdims=True)
            scale = (centred * theirs).sum(over, keepdims=True) / np.where(spread > 0, spread, 1)
            offset = (theirs - scale * ours).mean(over, keepdims=True)
            change = f"x * {listed(scale.ravel())} + {listed(offset.ravel())}"
            message = f"the port's values are {_spread(ours)}; the reference's are {_spread(theirs)}."
            standardised = abs(theirs.mean()) < 1e-3 and abs(theirs.std() - 1) < 1e-2
            fix = "Standardise each sample by its own mean and deviation (dividing by n)."
            yield edit(message, fix if standardised else f"Apply {change} to the port's result.", scale * ours + offset)
    low, high = theirs.min(), theirs.max()
    message = f"the reference stays within {low:.5g} to {high:.5g}; the port does not."
    yield edit(message, "Clip as the reference does.", ours.clip(low, high))
    for name, function in {"x ** 2": np.square, "sqrt(x)": np.sqrt, "log1p(x)": np.log1p, "log(x)": np.log}.items():
        if ours.min() > 0 or (ours.min() == 0 and function is not np.log):
            message = f"the reference's values are {name} of the port's."
            yield edit(message, f"Apply {name} to the port's result.", function(ours))
    yield from _log_floors(ours, theirs)


def _log_floors(ours: np.ndarray, theirs: np.ndarray) -> Iterator[Edit]:
    """Logarithms of one quantity, kept from zero in different ways: by an offset, or by a least value."""
    for base in (math.e, 10, 10**0.1, 10**0.05, 2):  # the third and fourth are decibels
        if max(np.abs(ours).max(), np.abs(theirs).max()) * math.log(base) > 80:
            continue
        port, reference = base**ours, base**theirs
        # What a floor hides can't be had back, so those elements only have to be among the quietest on both sides.
        floored = [(side == side.min()) & ((side == side.min()).sum() > 1) for side in (port, reference)]
        free = ~(floored[0] | floored[1])
        if free.sum() < max(16, free.size // 8):
            continue
        quiet = port[free] <= np.quantile(port[free], 0.1)
        offset = float(f"{np.median((reference - port)[free][quiet]):.3g}")
        offset = offset if abs(offset) > 1e-3 * np.median(port[free][quiet]) else 0.0
        moved, least = port + offset, float(f"{reference.min():.3g}")
        is_hidden = (floored[0] & (reference <= port.min() + max(offset, 0) * 1.01)) | (
            floored[1] & (moved <= least * 1.01 + 1e-3 * abs(offset))
        )
        mended = np.where(is_hidden, theirs, np.log(np.maximum(moved, 1e-300)) / math.log(base))
        said = [f"has {abs(offset):g} {'less' if offset > 0 else 'more'} under its logarithm"] * bool(offset)
        said += [f"goes down to the logarithm of {port.min():.3g}, and the reference to that of {least:g}"]
        fix = "Keep the logarithm's argument from zero as the reference does: "
        fix += f"add {offset:g} to it, and " * bool(offset)
        fix += f"let it be no less than {least:g}." if floored[1].any() else "give it no floor above the reference's."
        pair = functools.partial(lambda mended, _, theirs: (mended, theirs), mended)
        yield Edit("value-range", f"the port {'; it '.join(said)}.", fix, pair, Floor(offset, least))


def _spread(values: np.ndarray) -> str:
    return f"{values.min():.4g} to {values.max():.4g} (mean {values.mean():.3g}, deviation {values.std():.3g})"
