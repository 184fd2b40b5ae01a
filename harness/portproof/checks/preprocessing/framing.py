"""How one side resizes and crops a file of one size, fitted to what it makes of ramps and stripes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from portproof.checks.preprocessing.agreement import ROUNDING_RMS, rms
from portproof.checks.preprocessing.colour import ColourMap
from portproof.checks.preprocessing.resampling import CENTRES, METHODS, Axis, Method
from portproof_shared import pictures
from portproof_shared.pictures import Size


@dataclass(frozen=True)
class Turn:
    """One of the eight ways to lay a picture down: transposed or not, then flipped along either axis."""

    transposed: bool = False
    upside_down: bool = False
    mirrored: bool = False

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        picture = picture.swapaxes(0, 1) if self.transposed else picture
        return picture[:: -1 if self.upside_down else 1, :: -1 if self.mirrored else 1]

    def undo(self, picture: np.ndarray) -> np.ndarray:
        return Turn(self.transposed)(Turn(False, self.upside_down, self.mirrored)(picture))

    def __str__(self) -> str:
        upright = ["upright", "mirrored left to right", "flipped top to bottom", "rotated by 180°"]
        turned = ["transposed", "rotated clockwise", "rotated anticlockwise", "transposed and rotated by 180°"]
        return (turned if self.transposed else upright)[2 * self.upside_down + self.mirrored]


TURNS = [Turn(*flags) for flags in itertools.product((False, True), repeat=3)]


@dataclass(frozen=True)
class Sight:
    """One side's pictures of the patterns at one size."""

    size: Size
    grey: bool
    colours: ColourMap | None
    picture_of: Callable[[str], np.ndarray]  # by the pattern's kind

    def levels(self, kind: str) -> np.ndarray:
        picture = self.picture_of(kind)
        return self.colours.grey_levels(picture) if self.colours else picture.mean(axis=2)

    def turn(self) -> Turn:
        """How the side lays the file down."""
        across, down = self.levels("across"), self.levels("down")

        def uprightness(turn: Turn) -> float:
            return _rise(turn.undo(across).T) + _rise(turn.undo(down))

        return max(TURNS, key=uprightness)


def _rise(levels: np.ndarray) -> float:
    """Whether values rise down the rows. Only signs are added up, so that the edge of a padding counts little."""
    return float(np.sign(np.round(np.diff(levels, axis=0) / (np.ptp(levels) or 1), 5)).mean())


@dataclass(frozen=True)
class Framing:
    """Rows, then columns."""

    axes: tuple[Axis, Axis]
    padding: tuple[tuple[int, int], tuple[int, int]]
    method: Method | None  # None if no known method fits; the axes are then estimates

    def resample(self, pixels: np.ndarray, method: Method) -> np.ndarray:
        rows, columns = self.axes
        return columns.resample(rows.resample(pixels, method).swapaxes(0, 1), method).swapaxes(0, 1)


def misfit(expected: np.ndarray, seen: np.ndarray) -> float:
    """What is left, in grey levels, when any linear map of the expected (elements, channels) may explain the seen."""
    expected, seen = expected - expected.mean(axis=0), seen - seen.mean(axis=0)
    if not np.isfinite(seen).all() or not seen.any():
        return np.inf
    explained = expected @ np.linalg.lstsq(expected, seen, rcond=None)[0]
    return rms(seen - explained) * rms(expected) / (rms(explained) or 1e-30)


def fit_framings(sight: Sight) -> list[Framing]:
    """Every framing that reproduces the side, the best first; or one estimate."""
    turn = sight.turn()
    levels = {kind: turn.undo(sight.levels(kind)) for kind in ("across", "down", "columns", "rows")}
    spread = np.ptp(list(levels.values()), axis=0)
    content = spread > 1e-4 * spread.max()  # padding is the same whatever the file shows
    (top, bottom), (left, right) = (_extent(content.any(axis=axis)) for axis in (1, 0))
    levels = {kind: values[top:bottom, left:right] for kind, values in levels.items()}
    padding = ((top, content.shape[0] - bottom), (left, content.shape[1] - right))
    calibrated = sight.colours is not None
    rows = _AxisFit(sight.size[0], levels["down"].mean(axis=1), levels["rows"].mean(axis=1), calibrated)
    columns = _AxisFit(sight.size[1], levels["across"].mean(axis=0), levels["columns"].mean(axis=0), calibrated)

    # The texture took no part in the fit, so it tests it.
    texture = pictures.pattern("texture", sight.size, sight.grey).astype(np.float64)
    seen = turn.undo(sight.picture_of("texture"))[top:bottom, left:right]
    fits = []
    for method in METHODS:
        down = rows.best(method)
        across = down and columns.best(method)
        if down and across:
            framing = Framing((down, across), padding, method)
            decided = np.outer(down.decided(method), across.decided(method))
            left_over = misfit(framing.resample(texture, method)[decided], seen[decided])
            if left_over <= ROUNDING_RMS:
                fits.append((round(left_over, 1), framing))
    ranked = [framing for _, framing in sorted(fits, key=lambda fit: fit[0])]
    return ranked or [Framing((rows.estimate(), columns.estimate()), padding, None)]


def _extent(present: np.ndarray) -> tuple[int, int]:
    return int(present.argmax()), len(present) - int(present[::-1].argmax())


class _AxisFit:
    """The ramp says roughly where each output pixel is read; the stripes then pick the exact crop and size."""

    def __init__(self, length: int, ramp: np.ndarray, stripes: np.ndarray, calibrated: bool) -> None:
        self.length, self.count, self.stripes = length, len(ramp), stripes
        self.signal = pictures.stripes(length)
        self.step, self.middle = length / self.count, length / 2
        if calibrated and self.count > 4:
            margin = max(1, self.count // 8)  # kernels bend the ramp near the edges
            inner = slice(margin, -margin)
            from_middle = np.arange(self.count) - (self.count - 1) / 2
            step, middle = np.polyfit(from_middle[inner], ramp[inner] * (length - 1) / 255 + 0.5, 1)
            self.step, self.middle = max(float(step), 1e-2), float(middle)
        self.candidates = list(dict.fromkeys(self._candidates(calibrated)))
        self.shortlists: dict[str, list[Axis]] = {}

    def estimate(self) -> Axis:
        taken = max(1, round(self.step * self.count))
        return Axis(round(self.middle - taken / 2), taken, self.count, 0, self.count)

    def _candidates(self, calibrated: bool) -> Iterator[Axis]:
        length, count = self.length, self.count
        near = (0, -1, 1, -2, 2)
        sizes = [round(length / self.step) + change for change in near]
        if not calibrated:  # the ramp tells nothing, so try the centre of every usual size
            sizes = [*range(count, count * 2), length]
        for resized in (size for size in sizes if size >= count):
            centred = round(self.middle * resized / length - count / 2)
            for offset in (centred + change for change in near[:3]):
                if 0 <= offset <= resized - count:
                    yield Axis(0, length, resized, offset, count)
        for taken in (round(self.step * count) + change for change in near):
            for start in (round(self.middle - taken / 2) + change for change in near):
                if start >= 0 and 0 < taken <= length - start:
                    yield Axis(start, taken, count, 0, count)

    def best(self, method: Method) -> Axis | None:
        """The axis with which `method` reproduces the stripes."""
        if method.centres not in self.shortlists:
            self.shortlists[method.centres] = self._shortlist(method.centres)
        scores = {axis: self._misfit(axis, method) for axis in self.shortlists[method.centres]}
        found = min(scores, key=scores.__getitem__, default=None)
        return found if found and scores[found] <= ROUNDING_RMS else None

    def _shortlist(self, centres: str) -> list[Axis]:
        """Any kernel resembles a sharp one or a smooth one enough to show which axes are worth trying."""
        reach = 0.8 + self.length / 255
        near = [a for a in self.candidates if abs(a.start + a.positions(centres).mean() + 0.5 - self.middle) <= reach]
        rough = (Method("nearest", False, centres), Method("bilinear", centres == CENTRES[0], centres))
        kept = {axis for method in rough for axis in sorted(near, key=lambda axis: self._misfit(axis, method))[:2]}
        return [axis for axis in near if axis in kept]

    def _misfit(self, axis: Axis, method: Method) -> float:
        decided = axis.decided(method)
        return round(misfit(axis.resample(self.signal, method)[decided, None], self.stripes[decided, None]), 2)
