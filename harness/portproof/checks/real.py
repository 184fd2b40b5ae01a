"""The user's own module, unrecorded, on the weights and random samples with which the real reference ran."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from portproof.checks.comparison import Comparison
from portproof.frontends.probe_values import generator_for
from portproof.frontends.pytorch import gradient_values
from portproof.ir.reference import Observation, PassName, WeightSet
from portproof.ledger.ledger import CEILING, Obligation
from portproof.mapping import inputs
from portproof.mapping.matching import best_of
from portproof.observe.record.passes import run_pass
from portproof_shared.lazy import Lazy

FLOOR = 3e-5  # a correct ResNet50 differs by 1.7e-5 end to end
# Units in the last place by which weights are moved, to see what rounding can do. In 16 bits sums are still kept in 32.
_UNITS, _HALF_UNITS = 32, 3
NUDGES = (1, -1)

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Result:
    outputs: Tensors
    texts: Mapping[str, np.ndarray]
    state: Tensors  # what the pass left in the weights that it changed
    gradients: Tensors
    is_random: bool


def plain(value: torch.Tensor) -> torch.Tensor:
    return (value.float() if value.is_floating_point() else value).detach().cpu()


def nudged(weights: Tensors, direction: int, precision: torch.dtype) -> Tensors:
    """Moved by about a rounding error. The two directions are opposite, so a ReLU at its kink flips in one of them."""
    step = direction * torch.finfo(precision).eps * (_UNITS if precision == torch.float32 else _HALF_UNITS)

    def value(name: str) -> torch.Tensor:
        weight = weights[name].float()
        return weight * (1 + step * (torch.rand(weight.shape, generator=generator_for(name, 1)) - 0.5).sign())

    return Lazy(weights, value) if direction else weights


def held(
    comparison: Comparison,
    owed: Obligation,
    port: Callable[[int], torch.Tensor],
    reference: torch.Tensor,
    limit: float,
    scale: float = 0.0,
    ceiling: float = CEILING,
    nudges: Sequence[int] = NUDGES,
    lost: Callable[[], float] | None = None,
) -> bool:
    """Compare a result of the port's, which `port` gives for weights nudged in a direction, or in none.

    `lost` measures rounding that no nudge shows.
    """
    rounding = torch.finfo(comparison.precision).eps

    def again() -> Iterator[np.ndarray]:
        yield from (plain(port(direction)).numpy() for direction in nudges)
        yield from [ours + lost()] if lost else ()

    ours, theirs = plain(port(0)).numpy(), plain(reference).numpy()
    ceiling = max(ceiling, 16 * rounding)
    return owed.compare(ours, theirs, max(limit, rounding), scale=scale, rounding=again, ceiling=ceiling)


def in_port_layout(comparison: Comparison, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """The reference's output, if the port's shape is one that it may have."""
    allowed = inputs.output_layouts(theirs.shape, ours.shape, comparison.input_axes)
    return best_of(ours, plain(theirs), allowed)[1].apply(theirs, ours.shape) if allowed else theirs


class RealRun:
    """One pass on one set of weights. `result(direction)` runs it, once."""

    def __init__(
        self,
        comparison: Comparison,
        name: PassName,
        which: WeightSet,
        observed: Observation,
        to_differentiate: Callable[[Tensors], torch.Tensor] | None = None,
        kept: Callable[[Tensors], Tensors] = dict,
    ) -> None:
        """`kept` cuts the gradients down, which are otherwise as large as the model."""
        self.comparison, self.name, self.which, self.observed = comparison, name, which, observed
        self.weights = comparison.weights(which)
        self._to_differentiate, self._kept = to_differentiate, kept
        self.result = functools.cache(self.run)

    def run(self, direction: int = 0) -> Result:
        comparison, port = self.comparison, self.comparison.port
        # A GPU's fused kernels draw inside themselves, where a random sample can't be shared.
        device = "cpu" if self.observed.draws else comparison.options.device
        batch = comparison.port_batch(comparison.reference.batch(self.name))
        with port.on(device):
            port.load(nudged(self.weights, direction, comparison.precision))
            writes = self.which == "probe" and self.name in ("train", "losses")
            stored = [name for name in port.built if writes and not port.tensor(name).requires_grad]
            before = {name: port.tensor(name).detach().clone() for name in stored}
            # Gradients stay on: without them PyTorch's Transformer takes a path that zeroes padded positions.
            with port.untouched():
                generator = torch.get_rng_state()
                with comparison.shared_draws(self.name, self.observed.draws):
                    outputs = run_pass(port, self.name, {key: value.to(device) for key, value in batch.items()})
                after = {name: port.tensor(name) for name in stored}
                state = {name: plain(value).clone() for name, value in after.items() if not value.equal(before[name])}
                gradients = gradient_values(port, self._to_differentiate(outputs)) if self._to_differentiate else {}
                return Result(
                    {path: plain(value).clone() for path, value in outputs.items()},
                    dict(port.texts),
                    state,
                    self._kept({name: plain(value) for name, value in gradients.items()}),
                    not torch.get_rng_state().equal(generator),
                )
