"""Probe weights for PyTorch code, which has no trace to hold their recipes."""

from __future__ import annotations

import math
import zlib

import torch


def generator_for(name: str, seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed)


def probe_value(name: str, built: torch.Tensor, seed: int) -> torch.Tensor:
    """A value for one of PyTorch's weights that hides nothing: no zero bias, no scale of one."""
    noise = torch.rand(built.shape, generator=generator_for(name, seed))
    if built.squeeze().dim() > 1 and float(built.min()) <= 0:
        return (noise - 0.5) * math.sqrt(12 * len(built) / built.numel())
    if built.numel() and float(built.min()) > 0:
        return (noise + 0.5) * (built.float() if float(built.min()) > 0.1 else 1)
    return (noise - 0.5) * 0.6
