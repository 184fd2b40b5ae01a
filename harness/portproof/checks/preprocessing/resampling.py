"""The resize kernels of TensorFlow, PyTorch, Pillow and OpenCV, along one axis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Curve = Callable[[np.ndarray], np.ndarray]
CENTRES = ("half-pixel centres", "aligned corners", "TensorFlow 1's pixel centres")


def _cubic(b: float, c: float) -> Curve:
    near = [12 - 9 * b - 6 * c, -18 + 12 * b + 6 * c, 0, 6 - 2 * b]
    far = [-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c]
    return lambda x: np.where(x < 1, np.polyval(near, x), np.polyval(far, x)) / 6


def _lanczos(lobes: int) -> Curve:
    return lambda x: np.sinc(x) * np.sinc(x / lobes)


# The curve over distance, its radius, and whether edge pixels repeat (or else taps outside the image are dropped).
_CURVES: dict[str, tuple[Curve, float, bool]] = {
    "bilinear": (lambda x: 1 - x, 1, False),
    "bicubic (a = -0.5)": (_cubic(0, 0.5), 2, False),
    "bicubic (a = -0.75)": (_cubic(0, 0.75), 2, True),
    "box": (np.ones_like, 0.5, False),
    "lanczos3": (_lanczos(3), 3, False),
    "lanczos4": (_lanczos(4), 4, True),
    "lanczos5": (_lanczos(5), 5, False),
    "mitchell": (_cubic(1 / 3, 1 / 3), 2, False),
    "gaussian": (lambda x: np.exp(-2 * x**2), 1.5, False),
    "hamming": (lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x)), 1, False),
}


@dataclass(frozen=True)
class Method:
    kernel: str
    antialias: bool = False
    centres: str = CENTRES[0]

    def __str__(self) -> str:
        smoothing = "" if self.kernel not in _CURVES else "antialiased" if self.antialias else "not antialiased"
        return ", ".join(filter(None, [self.kernel, smoothing, self.centres]))


# The commonest first, since the first that fits is reported.
METHODS = (
    *(
        Method(kernel, False, centres)
        for kernel in ("bilinear", "nearest", "bicubic (a = -0.75)")
        for centres in CENTRES
    ),
    Method("area"),
    Method("adaptive average"),
    *(Method(kernel, True) for kernel in _CURVES if not _CURVES[kernel][2]),
    *(Method(kernel) for kernel in ("bicubic (a = -0.5)", "lanczos3", "lanczos4", "lanczos5", "mitchell", "gaussian")),
)
STOCK_CALLS = {
    Method("bilinear"): 'antialias=False on a tensor (F.interpolate(mode="bilinear"), or torchvision\'s resize), or '
    "cv2.INTER_LINEAR; Pillow always antialiases",
    Method("bilinear", True): 'F.interpolate(mode="bilinear", antialias=True), or Pillow\'s BILINEAR',
    Method("bilinear", False, CENTRES[1]): 'F.interpolate(mode="bilinear", align_corners=True)',
    Method("nearest"): 'F.interpolate(mode="nearest-exact"), or Pillow\'s NEAREST',
    Method("nearest", False, CENTRES[2]): 'F.interpolate(mode="nearest"), or cv2.INTER_NEAREST',
    Method("bicubic (a = -0.5)", True): 'F.interpolate(mode="bicubic", antialias=True), or Pillow\'s BICUBIC',
    Method("bicubic (a = -0.75)"): 'F.interpolate(mode="bicubic"), or cv2.INTER_CUBIC',
    Method("bicubic (a = -0.75)", False, CENTRES[1]): 'F.interpolate(mode="bicubic", align_corners=True)',
    Method("area"): "cv2.INTER_AREA",
    Method("adaptive average"): 'F.interpolate(mode="area")',
    Method("box", True): "Pillow's BOX",
    Method("hamming", True): "Pillow's HAMMING",
    Method("lanczos3", True): "Pillow's LANCZOS",
    Method("lanczos4"): "cv2.INTER_LANCZOS4",
}


@dataclass(frozen=True)
class Axis:
    """Take `length` pixels from `start`, resize them to `resized`, and keep `count` from `offset`."""

    start: int
    length: int
    resized: int
    offset: int
    count: int

    @property
    def step(self) -> float:
        return self.length / self.resized

    @property
    def window(self) -> tuple[float, float]:
        """The edges of what is kept, in the file's pixels."""
        return self.start + self.offset * self.step, self.start + (self.offset + self.count) * self.step

    def positions(self, centres: str) -> np.ndarray:
        """Where each output pixel is read, counted from `start`."""
        index = self.offset + np.arange(self.count)
        if centres == CENTRES[1]:
            return index * (self.length - 1) / max(self.resized - 1, 1)
        return index * self.step if centres == CENTRES[2] else (index + 0.5) * self.step - 0.5

    def decided(self, method: Method) -> np.ndarray:
        """False where "nearest" lands between two pixels, so that each library's rounding picks its own."""
        reach = self._reach(method.centres)
        tied = (np.abs(reach - np.round(reach)) < 1e-4) & (reach > 0)
        exact_in_binary = (self.step * 64).is_integer()
        return ~tied if method.kernel == "nearest" and not exact_in_binary else np.ones(self.count, bool)

    def _reach(self, centres: str) -> np.ndarray:
        return self.positions(centres) + (0 if centres == CENTRES[2] else 0.5)

    def resample(self, values: np.ndarray, method: Method) -> np.ndarray:
        """Along the first axis of `values`."""
        taps, weights = self._taps(method)
        picked = values[self.start + np.clip(taps, 0, self.length - 1)]
        return np.einsum("it,it...->i...", weights / weights.sum(axis=1, keepdims=True), picked)

    def _taps(self, method: Method) -> tuple[np.ndarray, np.ndarray]:
        if method.kernel == "nearest":
            return np.floor(self._reach(method.centres) + 1e-9).astype(int)[:, None], np.ones((self.count, 1))
        centre = self.positions(method.centres)[:, None]
        if method.kernel not in _CURVES:
            low, high = centre + 0.5 - self.step / 2, centre + 0.5 + self.step / 2
            taps = np.floor(low).astype(int) + np.arange(int(self.step) + 3)
            overlap = np.clip(np.minimum(high, taps + 1) - np.maximum(low, taps), 0, None)
            return taps, overlap if method.kernel == "area" else (overlap > 1e-6) * 1.0
        curve, radius, repeats = _CURVES[method.kernel]
        stretch = max(self.step, 1.0) if method.antialias else 1.0
        taps = np.floor(centre - radius * stretch).astype(int) + np.arange(int(2 * radius * stretch) + 2)
        distance = (taps - centre) / stretch
        used = (
            (distance > -radius + 1e-9) & (distance <= radius + 1e-9) & (repeats | (taps >= 0) & (taps < self.length))
        )
        return taps, np.where(used, curve(np.abs(distance)), 0.0)
