"""The one interface of a reference. A trace and PyTorch code implement it; scripts and saved models give traces."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from portproof.ir.node import Graph
from portproof.ir.reference import Observation, PassName, Weight, WeightSet
from portproof_shared.behaviour import Arrays, Behaviour
from portproof_shared.survey import Plan, Survey

if TYPE_CHECKING:
    from portproof.frontends.trace.file import Trace
    from portproof.observe.record.program import Program


class Reference(abc.ABC):
    framework: str
    input_names: tuple[str, ...]
    target_names: tuple[str, ...]
    weights: Mapping[str, Weight]
    passes: tuple[PassName, ...]
    absent: dict[PassName, str]  # why it has no such pass
    failed: dict[PassName, str]  # how such a pass raised
    losses_source: str | None  # "function" or "compiled"
    gradient_failure: str | None = None
    constants: frozenset[str] = frozenset()  # weights that it holds as constants, as a port may too
    channels_first = False  # as a port has them
    # One of these two. Only a training step needs to know which: it is measured where the reference lives.
    trace: Trace | None = None
    program: Program | None = None

    @property
    @abc.abstractmethod
    def precision(self) -> torch.dtype:
        """The coarsest type in which it computes."""

    @abc.abstractmethod
    def batch(self, name: PassName) -> dict[str, np.ndarray]:
        """The inputs and the targets, in its own layout."""

    @abc.abstractmethod
    def value(self, name: str, which: WeightSet) -> np.ndarray:
        """Of one weight; a new array each time."""

    @abc.abstractmethod
    def observed(self, name: PassName, which: WeightSet) -> Observation | None:
        """What the real framework computed, if that is known."""

    @abc.abstractmethod
    def graph(self, name: PassName, weight: Callable[[str], torch.Tensor]) -> Graph:
        """`weight` gives the probe weights, for a graph that has yet to be recorded."""

    @abc.abstractmethod
    def on_other_batches(self) -> Iterator[Reference]:
        """Itself, with other labels and masks. Only its losses on probe weights are known there."""

    @abc.abstractmethod
    def behaviour(self, batch: Arrays, which: WeightSet) -> Behaviour:
        """Over several calls, and on other batches."""

    @abc.abstractmethod
    def preprocess_modes(self) -> tuple[bool, ...]:
        """The values of `training` for which it has a preprocess(); none if it has no such function."""

    @abc.abstractmethod
    def survey(self, training: bool) -> tuple[list[str], Plan, Survey]:
        """The sample files, the probe images, and what its preprocess() makes of them."""

    def inputs(self, name: PassName) -> dict[str, torch.Tensor]:
        batch = tensors(self.batch(name))
        return {key: value.float() if value.is_floating_point() else value for key, value in batch.items()}


def tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    """As PyTorch expects them: indices are int64."""
    made = {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}
    return {name: tensor.long() if tensor.dtype == torch.int32 else tensor for name, tensor in made.items()}
