"""PyTorch functions that hide a layer's parts in one operation, recorded as those parts; and one that is kept whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from portproof.observe.record import recurrent, stft


def run_opened(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What the function returns; or None, for one that is left to PyTorch."""
    if function in recurrent.CELLS:
        return recurrent.run_stack(recurrent.CELLS[function], args)
    return _OPENED[function](*args, **kwargs) if function in _OPENED else None


def _glu(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def _embedding_bag(input: torch.Tensor, weight: torch.Tensor, **options: Any) -> torch.Tensor | None:
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        return None
    mode, padding, offsets = options["mode"], options["padding_idx"], options["offsets"]
    rows = F.embedding(input, weight)
    if options["per_sample_weights"] is not None:
        rows = rows * options["per_sample_weights"][..., None]
    counts = None if padding is None else input != padding % len(weight)
    if input.dim() == 1:
        starts, positions = offsets[: -1 if options["include_last_offset"] else None], torch.arange(len(input))
        in_bag = (positions >= starts[:, None]).sum(0) == torch.arange(1, len(starts) + 1)[:, None]
        counts = in_bag if counts is None else in_bag & counts
    if counts is None:
        return rows.amax(1) if mode == "max" else rows.sum(1) if mode == "sum" else rows.mean(1)
    counts = counts[..., None]
    if mode == "max":
        return torch.where(counts, rows, -torch.inf).amax(1).where(counts.any(1), 0.0)
    real = counts.to(rows.dtype)
    return (rows * real).sum(1) / (1 if mode == "sum" else real.sum(1).clamp(min=1))


_OPENED: dict[Any, Callable[..., Any]] = {F.glu: _glu, F.embedding_bag: _embedding_bag, torch.stft: stft.as_one_node}
