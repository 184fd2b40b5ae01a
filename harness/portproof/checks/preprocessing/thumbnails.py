"""Both sides' view of a sample, for the reports that show pictures."""

from __future__ import annotations

import base64

import numpy as np

from portproof.checks.preprocessing.agreement import relative_error
from portproof.report.finding import SampleView
from portproof_shared.pictures import encode_png
from portproof_shared.survey import as_picture

SIDE = 256


def sample_view(name: str, port: np.ndarray, reference: np.ndarray, pictures: bool) -> SampleView:
    """Both are drawn on the reference's scale, so that a wrong value range shows."""
    error = relative_error(port, reference)
    ours, theirs = as_picture(port), as_picture(reference)
    if not pictures or ours is None or theirs is None:
        return SampleView(name, error)
    ours, theirs = (np.nan_to_num(picture, posinf=0, neginf=0) for picture in (ours, theirs))
    low, high = theirs.min(), theirs.max()
    gap = np.abs(ours - theirs) if ours.shape == theirs.shape else None
    difference = "" if gap is None else _thumbnail(gap, 0, max(gap.max(), (high - low) / 64))
    return SampleView(name, error, _thumbnail(theirs, low, high), _thumbnail(ours, low, high), difference)


def _thumbnail(picture: np.ndarray, low: float, high: float) -> str:
    step = -(-max(picture.shape[:2]) // SIDE)
    shown = picture[::step, ::step, : 3 if picture.shape[2] >= 3 else 1]
    pixels = np.clip((shown - low) * 255 / ((high - low) or 1), 0, 255).round().astype(np.uint8)
    return base64.b64encode(encode_png(pixels)).decode("ascii")
