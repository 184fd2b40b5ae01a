"""PyTorch functions that hide a layer's parts in one operation, recorded as those parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from portproof.observe.record import recurrent


def run_opened(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What the function returns; or None, for one that is left to PyTorch."""
    if function in recurrent.CELLS:
        return recurrent.run_stack(recurrent.CELLS[function], args)
    return _OPENED[function](*args, **kwargs) if function in _OPENED else None


def _glu(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def _embedding_bag(input: torch.Tensor, weight: torch.Tensor, **options: Any) -> torch.Tensor | None:
    unusual = any(options[name] is not None for name in ("max_norm", "per_sample_weights"))
    mode, padding = options["mode"], options["padding_idx"]
    if input.dim() != 2 or unusual or (mode == "max" and padding is not None):
        return None
    rows = F.embedding(input, weight)
    if padding is None:
        return rows.amax(1) if mode == "max" else rows.sum(1) if mode == "sum" else rows.mean(1)
    real = (input != padding % len(weight))[..., None].to(rows.dtype)
    return (rows * real).sum(1) / (1 if mode == "sum" else real.sum(1).clamp(min=1))


_OPENED: dict[Any, Callable[..., Any]] = {F.glu: _glu, F.embedding_bag: _embedding_bag}
