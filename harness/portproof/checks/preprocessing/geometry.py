"""Orientation, resize and crop: how the two sides' framings of one size differ."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from portproof.checks.preprocessing.agreement import ROUNDING_RMS, relative_error
from portproof.checks.preprocessing.difference import PipelineDifference, by
from portproof.checks.preprocessing.framing import TURNS, Framing, Sight, Turn, fit_framings, misfit
from portproof.checks.preprocessing.resampling import CENTRES, STOCK_CALLS, Method
from portproof_shared import pictures
from portproof_shared.pictures import Size


def framed_alike(port: Sight, reference: Sight) -> bool:
    """Whether every output pixel is read from the same place, whatever is then done to its value."""
    for kind in ("columns", "rows"):
        ours, theirs = port.levels(kind), reference.levels(kind)
        if ours.shape != theirs.shape:
            return False
        if reference.colours is None:
            theirs = theirs * pictures.stripes(256).std() / (theirs.std() or 1)
        if misfit(theirs.reshape(-1, 1), ours.reshape(-1, 1)) > ROUNDING_RMS:
            return False
    return True


def compare_geometry(
    port: Sight, reference: Sight, port_on: Callable[[np.ndarray], np.ndarray]
) -> tuple[list[PipelineDifference], bool]:
    """The differences, and whether they come to one pixel at most. `port_on` runs the real port on given pixels."""
    ours, theirs = port.turn(), reference.turn()
    if ours == theirs:
        return _compare_framings(port, reference)

    # The port may turn the image before it resizes and crops, or after: undo it in both places, and keep the better.
    def before(turn: Turn, kind: str) -> np.ndarray:
        return port_on(turn(pictures.pattern(kind, port.size, port.grey)))

    def after(turn: Turn, kind: str) -> np.ndarray:
        return turn(port.picture_of(kind))

    trials = []
    for undo in (after, before):
        sights = (replace(port, picture_of=functools.cache(functools.partial(undo, turn))) for turn in TURNS)
        if righted := next((sight for sight in sights if sight.turn() == theirs), None):
            trials.append((_compare_framings(righted, reference)[0], righted))
    rest, righted = min(trials, key=lambda trial: len(trial[0]))
    orientation = PipelineDifference(
        "orientation",
        f"The port's image is {ours}; the reference's is {theirs}.",
        "Keep rows and columns in place: permute(2, 0, 1) moves the channels first, while transpose(0, 2) and .T "
        "also swap height and width."
        if ours == Turn(transposed=True)
        else f"Leave the image {theirs}: look for a flip, a rotation, or a reversed slice on the wrong axis.",
        confirmed=all(difference.confirmed for difference in rest),
        port_does=str(ours),
        reference_does=str(theirs),
        error=_error(port, reference),
        error_after_fix=None if rest else _error(righted, reference),
    )
    return [orientation, *rest], False


def _error(port: Sight, reference: Sight) -> float | None:
    return relative_error(port.levels("texture"), reference.levels("texture")) if reference.colours else None


def _compare_framings(port: Sight, reference: Sight) -> tuple[list[PipelineDifference], bool]:
    if framed_alike(port, reference):
        return [], False
    pairs = itertools.product(fit_framings(port), fit_framings(reference))
    # Where several framings fit (every kernel copies pixels at scale 1), blame as little as possible.
    ours, theirs = min(pairs, key=lambda pair: len(_aspects(pair[0], pair[1], port.size)))
    aspects = _aspects(ours, theirs, port.size)
    confirmed = ours.method is not None and theirs.method is not None
    if not confirmed and not aspects:
        aspects = {"method"}
    evidence = functools.partial(
        PipelineDifference,
        confirmed=confirmed,
        port_does=_describe(ours, port.size),
        reference_does=_describe(theirs, port.size),
        error=_error(port, reference),
        error_after_fix=_replayed_error(theirs, reference) if confirmed else None,
    )
    found = []
    if aspects & {"method", "size"}:
        found.append(evidence("resize", *_resize_wording(ours, theirs, aspects, port.size)))
    if "window" in aspects:
        message = f"Of a {by(port.size)} file, the port keeps {_kept(ours)}; the reference keeps {_kept(theirs)}."
        found.append(evidence("crop", message, _crop_fix(theirs, port.size)))
    return found, confirmed and "method" not in aspects and _one_pixel_apart(ours, theirs)


def _replayed_error(framing: Framing, reference: Sight) -> float | None:
    """How far the port's recipe, with the reference's settings, is from the real reference on a probe not fitted to."""
    if reference.colours is None or framing.method is None or np.any(framing.padding):
        return None
    texture = pictures.pattern("texture", reference.size, reference.grey) @ reference.colours.shares.mean(axis=0)
    return relative_error(reference.turn()(framing.resample(texture, framing.method)), reference.levels("texture"))


def _crops(framing: Framing, size: Size) -> bool:
    kept = [axis.window[1] - axis.window[0] for axis in framing.axes]
    return bool(np.any(framing.padding)) or max(np.subtract(size, kept)) > (0.01 if framing.method else 2)


def _centred(framing: Framing, size: Size) -> bool:
    return all(
        abs(sum(axis.window) - length) <= 1.01 * max(axis.step, 1)
        for axis, length in zip(framing.axes, size, strict=True)
    )


def _aspects(ours: Framing, theirs: Framing, size: Size) -> set[str]:
    """Which of "method", "size" and "window" differ."""
    axes = list(zip(ours.axes, theirs.axes, strict=True))
    exact = ours.method is not None and theirs.method is not None
    slack = 0.01 if exact else 1 + max(axis.step for axis in theirs.axes)
    aspects = {"method"} if exact and ours.method != theirs.method else set()
    same_window = all(np.abs(np.subtract(a.window, b.window)).max() <= slack for a, b in axes)
    if same_window and ours.padding == theirs.padding:
        return aspects | ({"size"} if any(a.count != b.count for a, b in axes) else set())
    # Both crop last, from images that they resized differently: the crop itself may be right.
    resized_apart = any(a.resized != b.resized for a, b in axes) and all(a.length == b.length for a, b in axes)
    if exact and resized_apart and _crops(ours, size) and _crops(theirs, size):
        same_crop = all(a.count == b.count for a, b in axes) and _centred(ours, size) == _centred(theirs, size)
        return aspects | ({"size"} if same_crop or np.any(theirs.padding) else {"size", "window"})
    return aspects | {"window"}


def _one_pixel_apart(ours: Framing, theirs: Framing) -> bool:
    return all(
        abs(a.count - b.count) <= 1 and np.abs(np.subtract(a.window, b.window)).max() <= 1.5 * max(b.step, 1)
        for a, b in zip(ours.axes, theirs.axes, strict=True)
    )


def _kept(framing: Framing) -> str:
    (top, bottom), (left, right) = (np.round(axis.window, 1) for axis in framing.axes)
    padded = f", padded by {framing.padding}" if np.any(framing.padding) else ""
    return f"rows {top:g} to {bottom:g} and columns {left:g} to {right:g}{padded}"


def _describe(framing: Framing, size: Size) -> str:
    rows, columns = framing.axes
    steps = []
    if (rows.length, columns.length) != tuple(size):
        steps.append(f"crops {rows.length} x {columns.length} at ({rows.start}, {columns.start})")
    if (rows.length, columns.length) != (rows.resized, columns.resized):
        steps.append(f"resizes to {rows.resized} x {columns.resized} ({framing.method or 'unknown kernel'})")
    if (rows.count, columns.count) != (rows.resized, columns.resized):
        steps.append(f"crops {rows.count} x {columns.count} at ({rows.offset}, {columns.offset})")
    if np.any(framing.padding):
        steps.append(f"pads by {framing.padding}")
    return ", then ".join(steps) or "keeps every pixel"


def _resize_wording(ours: Framing, theirs: Framing, aspects: set[str], size: Size) -> tuple[str, str]:
    messages, fixes = [], []
    if "size" in aspects:
        mine, wanted = (by(axis.resized for axis in framing.axes) for framing in (ours, theirs))
        messages.append(f"The port resizes a {by(size)} file to {mine}; the reference, to {wanted}.")
        fixes.append(
            f"Resize it to {wanted} (height x width). Pillow and OpenCV take the width first, and torchvision takes "
            "a single number for the shorter side."
        )
    if "method" in aspects:
        mine, wanted = (str(framing.method or "of an unknown kind") for framing in (ours, theirs))
        messages.append(f"The port's resize is {mine}; the reference's is {wanted}.")
        fixes.append(_method_fix(theirs.method))
    return " ".join(messages), " ".join(fixes)


def _method_fix(method: Method | None) -> str:
    if method is None:
        return "Resize in the same steps as the reference, with the same kernel and antialiasing."
    if method in STOCK_CALLS:
        return f"Use {STOCK_CALLS[method]}."
    reading = "i * in / out" if method.centres == CENTRES[2] else "the same positions"
    return f"No stock call is {method}: read output pixel i at {reading} yourself, or accept the difference."


def _crop_fix(theirs: Framing, size: Size) -> str:
    if not _crops(theirs, size):
        return "Do not crop: the reference uses the whole image."
    hint = " TensorFlow centres a crop at (size - crop) // 2; torchvision rounds." if _centred(theirs, size) else ""
    return f"Do as the reference does: on this file it {_describe(theirs, size)}.{hint}"
