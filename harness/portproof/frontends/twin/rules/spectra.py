"""Complex numbers and Fourier transforms."""

from __future__ import annotations

import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule

_PARTS = {"Angle": torch.angle, "ComplexAbs": torch.abs, "Conj": torch.conj_physical, "Imag": torch.imag}
_TRANSFORMS = {"FFT": torch.fft.fftn, "IFFT": torch.fft.ifftn, "RFFT": torch.fft.rfftn, "IRFFT": torch.fft.irfftn}
_RANKS = {"": 1, "2D": 2, "3D": 3}


@rule(*_PARTS)
def part(call: Call) -> torch.Tensor:
    return _PARTS[call.operation.type](call.tensor())


@rule("Real")
def real_part(call: Call) -> torch.Tensor:
    return call.tensor().real


@rule("Complex")
def from_parts(call: Call) -> torch.Tensor:
    return torch.complex(*call.tensors())


@rule(*(name + rank for name in _TRANSFORMS for rank in _RANKS))
def fourier(call: Call) -> torch.Tensor:
    name, _, rank = call.operation.type.partition("FFT")
    sizes = call.ints(1) if len(call.values) > 1 else None
    return _TRANSFORMS[name + "FFT"](call.tensor(), s=sizes, dim=list(range(-_RANKS[rank], 0)))
