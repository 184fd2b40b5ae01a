"""Where in a tensor an error sits."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F

from portproof.report.finding import Histograms

_MOST = 0.95
_BINS = 32


def in_words(port: torch.Tensor, reference: torch.Tensor) -> str:
    energy = (port.double() - reference.double()).nan_to_num(0, 0, 0).square()
    total = float(energy.sum())
    if energy.dim() < 2 or not total:
        return "everywhere"
    for axis, name in ((0, "sample"), (1, "channel")):
        shares = energy.transpose(0, axis).flatten(1).sum(1) / total
        if len(shares) > 2 and float(shares.max()) > _MOST:
            return f"in one {name} (index {int(shares.argmax())} of axis {axis})"
    if energy.dim() > 2 and min(energy.shape[2:]) > 4:
        inner = energy[(slice(None), slice(None), *[slice(2, -2)] * (energy.dim() - 2))]
        if float(inner.sum()) < 1e-3 * total:
            return "at the borders"
    share = float((energy > 1e-8 * float(energy.max())).double().mean())
    return "everywhere" if share > 0.3 else f"in {share:.0%} of the elements"


def histograms(port: torch.Tensor, reference: torch.Tensor) -> Histograms | None:
    ours, theirs = (value[value.isfinite()].float() for value in (port, reference))
    both = torch.cat([ours, theirs])
    if not len(both) or both.min() == both.max():
        return None
    low, high = float(both.min()), float(both.max())
    counts = [tuple(torch.histc(values, _BINS, low, high).long().tolist()) for values in (theirs, ours)]
    return Histograms(tuple(torch.linspace(low, high, _BINS + 1).tolist()), *counts)


def pictures(port: torch.Tensor, reference: torch.Tensor) -> dict[str, Any]:
    """A finding's evidence: a map of the error over the last two axes, and both histograms."""
    counted = histograms(port, reference)
    if port.numel() < 16 or counted is None:
        return {}
    error = (port - reference).abs().nan_to_num(0, 0, 0).float()
    error = error.reshape(-1, *error.shape[-2:]).mean(0) if error.dim() > 1 else error[None]
    small = F.adaptive_max_pool2d(error[None], [min(length, 48) for length in error.shape])[0]
    return {
        "error_map": [[float(f"{element:.3g}") for element in row] for row in small.tolist()],
        "histograms": asdict(counted),
    }
