"""Channel order and value range, read from what each side makes of flat colours."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from portproof.checks.preprocessing.agreement import relative_error
from portproof.checks.preprocessing.difference import PipelineDifference, listed
from portproof_shared.pictures import FLAT_COLOURS

EXACT, ROUNDED = 0.05, 1.5  # grey levels; a conversion to grey rounds to 8 bits
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# Each as (pixel - mean) / deviation, for red, green and blue pixels of 0 to 255.
CONVENTIONS: dict[str, tuple[float | np.ndarray, float | np.ndarray]] = {
    "0 to 255": (0, 1),
    "0 to 1": (0, 255),
    '-1 to 1 (Keras\'s "tf" mode)': (127.5, 127.5),
    "-0.5 to 0.5": (127.5, 255),
    "ImageNet's mean and deviation (torchvision, Keras's \"torch\" mode)": (255 * _MEAN, 255 * _DEVIATION),
    "ImageNet's mean and deviation for 0 to 1, applied to 0 to 255": (_MEAN, _DEVIATION),
    "0 to 255 less ImageNet's mean (Keras's \"caffe\" mode)": (np.array([123.68, 116.779, 103.939]), 1),
    "CLIP's mean and deviation": (np.array([122.771, 116.746, 104.094]), np.array([68.501, 66.632, 70.323])),
}


@dataclass(frozen=True)
class ColourMap:
    """output = matrix @ the file's colour + offset"""

    matrix: np.ndarray
    offset: np.ndarray
    flats: np.ndarray  # the real output for each of FLAT_COLOURS
    misfit: float  # in grey levels

    @property
    def gain(self) -> np.ndarray:
        """What one grey level becomes, in each output channel."""
        return self.matrix.sum(axis=1)

    @property
    def level(self) -> float:
        return float(np.abs(self.gain).max())

    @property
    def shares(self) -> np.ndarray:
        """How much of each of the file's colours each output channel takes."""
        return self.matrix / self.gain[:, None]

    def grey_levels(self, picture: np.ndarray) -> np.ndarray:
        return ((picture - self.offset) / self.gain).mean(axis=2)


def read_colours(picture_of: Callable[[str], np.ndarray | None], grey: bool) -> ColourMap | None:
    """The side's map, unless it is not linear or depends on the whole image."""
    pictures = [picture for picture in map(picture_of, FLAT_COLOURS) if picture is not None]
    if len(pictures) < len(FLAT_COLOURS) or len({picture.shape for picture in pictures}) > 1:
        return None
    content = (pictures[0] != pictures[1]).any(axis=2)  # padding is the same around black and white
    if not content.any() or not np.isfinite(pictures).all():
        return None
    flats = np.array([np.median(picture[content], axis=0) for picture in pictures])
    colours = np.array(list(FLAT_COLOURS.values()), float)[:, : 1 if grey else 3]
    design = np.column_stack([colours, np.ones(len(colours))])
    solution = np.linalg.lstsq(design, flats, rcond=None)[0]
    gain = np.abs(solution[:-1].sum(axis=0))
    if gain.min() <= 1e-3 * np.abs(solution[:-1]).max():
        return None
    misfit = float((np.abs(design @ solution - flats) / gain).max())
    return ColourMap(solution[:-1].T, solution[-1], flats, misfit) if misfit <= ROUNDED else None


def channel_sources(port: ColourMap, reference: ColourMap) -> list[int] | None:
    """For each of the reference's channels, the port's channel that holds the same colour."""
    orders = map(list, itertools.permutations(range(len(port.gain))))
    return next((order for order in orders if np.abs(port.shares[order] - reference.shares).max() < 0.02), None)


def recoloured(picture: np.ndarray, port: ColourMap, reference: ColourMap) -> np.ndarray:
    """The port's picture with the reference's channel order and value range."""
    levels = (picture - port.offset) / port.gain
    return levels[..., channel_sources(port, reference) or slice(None)] * reference.gain + reference.offset


def compare_colours(port: ColourMap, reference: ColourMap) -> list[PipelineDifference]:
    limit = EXACT if max(port.misfit, reference.misfit) < EXACT / 5 else ROUNDED
    if np.abs((port.flats - reference.flats) / reference.gain).max() <= limit:
        return []
    order, in_place = channel_sources(port, reference), list(range(len(port.gain)))
    after = relative_error(recoloured(port.flats, port, reference), reference.flats) if order else None

    def same_range(channels: list[int]) -> bool:
        ends = (port.flats[:2, channels] - reference.flats[:2]) / reference.gain  # black and white
        return bool(np.abs(ends).max() <= limit)

    found = []
    if order != in_place:
        ours, theirs = _channels(port), _channels(reference)
        reordered = (port.flats - port.offset) / port.gain * reference.gain + reference.offset
        found.append(
            PipelineDifference(
                "channel-order",
                f"The port's channels are {ours}; the reference's are {theirs}.",
                _order_fix(ours, theirs),
                confirmed=True,
                port_does=f"gives {ours}",
                reference_does=f"gives {theirs}",
                error=relative_error(reordered, reference.flats),
                error_after_fix=after,
                endings=(f"$it[{order}]", f"$it[..., {order}]") if order else (),
            )
        )
    # Constants that follow their colours, or keep their places, are right once the channels are.
    if not same_range(in_place) and not same_range(order or in_place):
        found.append(
            PipelineDifference(
                "value-range",
                f"The port's pixels are {_range(port)}; the reference's are {_range(reference)}.",
                _range_fix(reference),
                confirmed=True,
                port_does=_formula(port),
                reference_does=_formula(reference),
                error=relative_error(port.flats[:, order or in_place], reference.flats),
                error_after_fix=after,
                statistics=(_code(-reference.offset / reference.gain / 255), _code(1 / reference.gain / 255)),
                endings=tuple(_endings(port, reference)),
            )
        )
    return found


def _code(values: np.ndarray) -> str:
    return str([float(f"{round(value, 6) + 0.0:.5g}") for value in values])


def _endings(port: ColourMap, reference: ColourMap) -> Iterator[str]:
    """The one scaling that turns the port's range into the reference's, on a tensor or an array."""
    deviation = port.gain / reference.gain
    mean = port.offset - reference.offset * deviation
    for spelt in ("torch.tensor({})[:, None, None]", "np.float32({})[:, None, None]", "np.float32({})"):
        less, over = (spelt.format(_code(each)) if "[" in listed(each) else listed(each) for each in (mean, deviation))
        shifted = "$it" if less == "0" else f"($it - {less})".replace("- -", "+ ")
        if over != "1" and "[" not in over and float(over) < 0.5:
            yield f"{shifted} * {listed(1 / deviation)}"
        else:
            yield shifted if over == "1" else f"{shifted} / {over}"


def _channels(colours: ColourMap) -> str:
    if colours.shares.shape[1] == 1:
        return "grey"
    if np.abs(colours.shares.max(axis=1) - 1).max() < 0.02:
        return "".join("RGB"[index] for index in colours.shares.argmax(axis=1))
    mixes = (
        " + ".join(f"{share:.2f} {name}" for share, name in zip(row, "RGB", strict=True)) for row in colours.shares
    )
    return ", ".join(dict.fromkeys(mixes))


def _order_fix(ours: str, theirs: str) -> str:
    if (ours, theirs) == ("BGR", "RGB"):
        return "Reverse the channels after decoding: cv2.cvtColor(image, cv2.COLOR_BGR2RGB). OpenCV reads BGR."
    if (ours, theirs) == ("RGB", "BGR"):
        return "Reverse the channels: image[..., ::-1] on an array, or image.flip(0) on a channels-first tensor."
    return f"Make the channels {theirs}. If the port converts to grey, check that it starts from the order it expects."


def _range_fix(reference: ColourMap) -> str:
    if _formula(reference) == "x":
        return "Leave the pixels at 0 to 255. `ToTensor()` divides by 255, while `pil_to_tensor()` does not."
    if _formula(reference) == "x / 255":
        return "Divide pixels of 0 to 255 by 255, once, and do no more. `ToTensor()` does that."
    mean, deviation = listed(-reference.offset / reference.gain / 255), listed(1 / reference.gain / 255)
    normalise = f"Normalize(mean={mean}, std={deviation})"
    return f"From pixels of 0 to 255, compute `{_formula(reference)}`; after `ToTensor()` that is `{normalise}`."


def _formula(colours: ColourMap) -> str:
    mean, deviation = listed(np.round(-colours.offset / colours.gain, 3)), listed(1 / colours.gain)
    if deviation == "1":
        return "x" if mean == "0" else f"x - {mean}"
    return f"x / {deviation}" if mean == "0" else f"(x - {mean}) / {deviation}"


def _range(colours: ColourMap) -> str:
    channels = len(colours.gain)
    for name, (mean, deviation) in CONVENTIONS.items():
        for order in (colours.shares.argmax(axis=1), np.arange(channels) % 3):
            means, deviations = np.broadcast_to(mean, 3)[order], np.broadcast_to(deviation, 3)[order]
            ends = colours.flats[:2] * deviations + means
            if np.abs(ends - [[0], [255]]).max() < 0.1:
                return name if name[0] in "-0" else f"normalised by {name}"
    return _formula(colours)
