"""The normalisations that TensorFlow has as single operations."""

from __future__ import annotations

import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.primitives import local_response_norm
from portproof.frontends.twin.registry import rule


@rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(call: Call) -> list[torch.Tensor | None]:
    x, training = call.channels_first(call.tensor()), call["is_training"]
    # A layer norm, or a norm without scale or centre, passes ones and zeros.
    scale = None if call.is_known(1) and (call.values[1] == 1).all() else call.tensor(1)
    offset = None if call.is_known(2) and not call.values[2].any() else call.tensor(2)
    mean, variance = (None, None) if training else call.tensors(slice(3, 5))
    # Unlike F.batch_norm, this takes a single value for each channel.
    y = torch.batch_norm(x, scale, offset, _fixed(mean), _fixed(variance), training, 0.0, call["epsilon"], False)
    axes = [0, *range(2, x.ndim)]
    if training and call.uses(1):
        mean = _running(call, 3, x.mean(axes))
    if training and call.uses(2):
        variance = _running(call, 4, x.var(axes, correction=int(x.numel() > x.shape[1])))
    return [call.as_given(y), mean, variance, mean, variance, None]


def _fixed(statistic: torch.Tensor | None) -> torch.Tensor | None:
    """The fused operation passes no gradient to its statistics, and PyTorch refuses those that ask for one."""
    return statistic.detach() if statistic is not None and statistic.requires_grad else statistic


def _running(call: Call, position: int, batch: torch.Tensor) -> torch.Tensor:
    factor = call.get("exponential_avg_factor", 1.0)
    return batch if factor == 1 else call.tensor(position) * (1 - factor) + batch * factor


@rule("LRN")
def response_norm(call: Call) -> torch.Tensor:
    x = call.channels_first(call.tensor())
    settings = {name: call[name] for name in ("bias", "alpha", "beta")}
    return call.as_given(local_response_norm(x, radius=call["depth_radius"], **settings))
