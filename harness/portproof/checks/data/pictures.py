"""Both sides' first batch as a sheet of pictures, for the reports that show them."""

from __future__ import annotations

import base64

import numpy as np

from portproof.checks.data.samples import Both
from portproof.checks.two_samples import distances, projected
from portproof.report.finding import SampleView
from portproof_shared.pictures import encode_png

_SIDE = 3  # pictures to a row, and rows


def batch_view(name: str, both: Both, mended: Both) -> SampleView:
    """Each of the reference's samples stands opposite the nearest of the port's. Both are on the reference's scale."""
    theirs = both.reference.distinct[: _SIDE**2]
    is_alike = mended.port.values.shape[1:] == theirs.shape[1:]
    nearest = distances(projected(theirs), projected(mended.port.values)).argmin(axis=1) if is_alike else []
    if len(set(nearest)) < len(theirs) / 2:
        nearest = np.unique(both.port.ids, return_index=True)[1][: _SIDE**2]
    low, high = theirs.min(), theirs.max()
    return SampleView(name, None, _sheet(theirs, low, high), _sheet(both.port.values[nearest], low, high))


def _sheet(pictures: np.ndarray, low: float, high: float) -> str:
    pictures = pictures.reshape(*pictures.shape[:3], -1)
    levels = np.clip(
        np.nan_to_num(pictures[..., : 3 if pictures.shape[3] >= 3 else 1] - low) * 255 / ((high - low) or 1), 0, 255
    )
    columns = min(_SIDE, len(levels))
    framed = np.pad(levels, [(0, -len(levels) % columns), (1, 1), (1, 1), (0, 0)], constant_values=255)
    sheet = np.concatenate([np.concatenate(row, axis=1) for row in np.split(framed, len(framed) // columns)])
    return base64.b64encode(encode_png(sheet.round().astype(np.uint8))).decode("ascii")
