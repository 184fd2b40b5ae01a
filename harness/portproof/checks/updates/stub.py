"""One parameter group of a real PyTorch optimizer, at work on the stub."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from portproof.checks.updates.rules import Response
from portproof.observe.events.rates import with_groups
from portproof_shared.training_probes import respond, stub


class Stub:
    """Make it before the optimizer's first step: state that is there then says where the accumulators start."""

    def __init__(self, optimizer: Optimizer, group: Mapping[str, Any], is_sparse: bool = False) -> None:
        self.optimizer, self._is_sparse = optimizer, is_sparse
        self.group = {key: item for key, item in group.items() if key not in ("param_names", "params")}
        self.group.update({key: False for key in ("fused", "capturable") if key in group})
        first = group["params"][0]
        self._state = {
            key: float(item.flatten()[0]) if key != "step" and getattr(item, "shape", None) == first.shape else [item]
            for key, item in copy.deepcopy(optimizer.state.get(first, {})).items()
        }

    def response(
        self, rates: Sequence[float], around: Mapping[str, float], is_vector: bool = False, renewed: bool = False
    ) -> Response:
        """`renewed` if the step makes its optimizer anew each time."""
        settings = {key: item for key, item in self.group.items() if type(item) in (int, float, bool)}
        settings.update(zip(("beta1", "beta2"), self.group.get("betas", ()), strict=False))
        shape = (-1,) if is_vector and not self._is_sparse else stub()[0].shape
        try:
            moves = self._moves(torch.float64, shape, rates, around, renewed)
        except RuntimeError:  # an optimizer of the user's own may insist on float32
            moves = self._moves(torch.float32, shape, rates, around, renewed).astype(np.float32)
        return Response(type(self.optimizer).__name__, settings, around, rates, moves)

    def _moves(
        self, dtype: torch.dtype, shape: Any, rates: Sequence[float], around: Mapping[str, float], renewed: bool
    ) -> np.ndarray:
        parameter = torch.nn.Parameter(torch.zeros(stub()[0].shape, dtype=dtype).reshape(shape))
        made: list[Optimizer] = []

        def update(weights: np.ndarray, gradient: np.ndarray, rate: float) -> np.ndarray:
            if renewed or not made:
                made.append(with_groups(self.optimizer, [{**self.group, "params": [parameter]}]))
                for key, item in self._state.items() if not renewed else ():
                    start = copy.deepcopy(item[0]) if isinstance(item, list) else torch.full_like(parameter.data, item)
                    made[-1].state[parameter][key] = start
            parameter.data = torch.tensor(weights, dtype=dtype).reshape(shape)
            given = torch.tensor(gradient, dtype=dtype).reshape(shape)
            parameter.grad = given.to_sparse(1) if self._is_sparse else given
            made[-1].param_groups[0]["lr"] = rate
            made[-1].step()
            return parameter.detach().numpy().reshape(weights.shape)

        return respond(update, rates, dict(around))
