"""When two preprocessed arrays count as equal."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# In grey levels of an 8-bit file. Pillow and OpenCV round to 8 bits after resizing, where TensorFlow keeps floats.
ROUNDING_RMS, ROUNDING_WORST = 0.75, 4.0
JPEG_RMS, JPEG_WORST = 4.0, 48.0
FLOAT_NOISE = 2e-4  # relative; a float32 log-spectrogram is this far from itself in another library


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def relative_error(port: np.ndarray, reference: np.ndarray) -> float | None:
    """The norm of the difference over the reference's norm; None if the shapes differ or a value is not finite."""
    if port.shape != reference.shape:
        return None
    error = rms(_difference(port, reference)) / (rms(np.nan_to_num(reference, posinf=0, neginf=0) * 1.0) or 1.0)
    return error if np.isfinite(error) else None


def _difference(port: np.ndarray, reference: np.ndarray) -> np.ndarray:
    # The logarithm of silence is the same infinity on both sides.
    with np.errstate(invalid="ignore"):
        return np.where(port == reference, 0.0, port.astype(np.float64) - reference)


@dataclass(frozen=True)
class Agreement:
    level: float | None  # what one grey level of the file becomes in the reference's output; None if not images
    tolerance: float = 0.0  # the user's, relative
    lossy: bool = False  # the file is a JPEG, which decoders round differently

    def holds(self, port: np.ndarray, reference: np.ndarray) -> bool:
        if self.level is None and reference.dtype.kind != "f" and not self.tolerance:
            return np.array_equal(port, reference)
        error = relative_error(port, reference)
        if error is not None and error <= max(FLOAT_NOISE, self.tolerance):
            return True
        typical, worst = (JPEG_RMS, JPEG_WORST) if self.lossy else (ROUNDING_RMS, ROUNDING_WORST)
        if self.level is None or port.shape != reference.shape:
            return False
        levels = _difference(port, reference) / self.level
        return rms(levels) <= typical and bool(np.abs(levels).max() <= worst)
