"""Calling a real PyTorch side so that only its own state can make two calls differ."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from portproof.observe import slots
from portproof.observe.record.program import Batch, Program
from portproof_shared.behaviour import Arrays
from portproof_shared.ownership import owner

Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Runner:
    program: Program
    convert: Callable[[Any], Batch]  # from arrays in the reference's layout

    @property
    def variables(self) -> dict[str, Any]:
        """The globals of the side's own file."""
        variables = getattr(self.program.functions.table["build"], "__globals__", {})
        is_own = owner(variables.get("__file__") or "<none>") == "user" and variables["__name__"] != "__main__"
        return variables if is_own else {}

    def snapshot(self) -> slots.Snapshot:
        return slots.snapshot(self.program.model, self.variables)

    def forward(self, batch: Arrays) -> Outputs:
        """In evaluation mode, and with the same random draws every time."""
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        outputs = self.program.forward({name: value.clone() for name, value in self.convert(batch).items()})
        return {path: value.detach().cpu().double().numpy().copy() for path, value in outputs.items()}

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[slots.Snapshot]:
        start = self.snapshot()
        with torch.random.fork_rng(devices=[]):
            try:
                yield start
            finally:
                self.rewind(start)

    def rewind(self, state: slots.Snapshot) -> None:
        slots.restore(slots.changed(state, self.snapshot()), state)

    def calls(self, batches: Sequence[Arrays]) -> list[Outputs]:
        outputs = []
        with self.leaving_no_trace():
            for batch in batches:
                outputs.append(self.forward(batch))
                self.program.reset()
        return outputs


def distance(first: Arrays, second: Arrays) -> float | None:
    """The norm of the difference over the first's norm, across all outputs."""
    if [array.shape for array in first.values()] != [array.shape for array in second.values()]:
        return None
    ours, theirs = (np.concatenate([array.ravel() for array in side.values()]) for side in (first, second))
    error = float(np.linalg.norm(ours - theirs) / (np.linalg.norm(ours) or 1))
    return error if np.isfinite(error) else None
