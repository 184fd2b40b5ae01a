"""Colour spaces and adjustments, on channels-last images."""

from __future__ import annotations

import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule


def _to_hsv(x: torch.Tensor) -> torch.Tensor:
    red, green, blue = x.unbind(-1)
    value = x.amax(-1)
    spread = value - x.amin(-1)
    sixths = torch.where(green == value, blue - red + 2 * spread, red - green + 4 * spread)
    hue = torch.where(red == value, green - blue, sixths) / (6 * torch.where(spread > 0, spread, 1))
    saturation = torch.where(value > 0, spread / torch.where(value > 0, value, 1), 0)
    return torch.stack([torch.where(hue < 0, hue + 1, hue), saturation, value], -1)


def _to_rgb(hue: torch.Tensor, saturation: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    shares = torch.stack([(6 * hue - 3).abs() - 1, 2 - (6 * hue - 2).abs(), 2 - (6 * hue - 4).abs()], -1).clamp(0, 1)
    return (1 + saturation[..., None] * (shares - 1)) * value[..., None]


@rule("RGBToHSV")
def rgb_to_hsv(call: Call) -> torch.Tensor:
    return _to_hsv(call.tensor())


@rule("HSVToRGB")
def hsv_to_rgb(call: Call) -> torch.Tensor:
    return _to_rgb(*call.tensor().unbind(-1))


@rule("AdjustHue")
def turn_hue(call: Call) -> torch.Tensor:
    x = call.tensor()
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    hue = (_to_hsv(x)[..., 0] + call.tensor(1)) % 1
    return low + (high - low) * _to_rgb(hue, torch.ones_like(hue), torch.ones_like(hue))


@rule("AdjustSaturation")
def scale_saturation(call: Call) -> torch.Tensor:
    hue, saturation, value = _to_hsv(call.tensor()).unbind(-1)
    return _to_rgb(hue, (saturation * call.tensor(1)).clamp(0, 1), value)


@rule("AdjustContrastv2")
def scale_contrast(call: Call) -> torch.Tensor:
    mean = call.tensor().mean((-3, -2), keepdim=True)
    return (call.tensor() - mean) * call.operand(1) + mean
