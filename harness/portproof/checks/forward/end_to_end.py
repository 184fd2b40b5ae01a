"""The real port against the real reference, so that a fault in recording or replay can't pass a wrong port."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.passes import AlignedPass
from portproof.checks.references import tensors
from portproof.ir.reference import Observation, WeightSet
from portproof.ir.replay import ReplayError
from portproof.mapping import inputs
from portproof.mapping.effects import free_run
from portproof.mapping.matching import relative_error
from portproof.mapping.probe import Probe, generator_for
from portproof.observe.record.passes import run_pass
from portproof_shared.lazy import Lazy

FLOOR = 3e-5  # a correct ResNet50 differs by 1.7e-5 end to end
NOISE_FACTOR = 30  # times what the port's own result moves when its weights move by one unit in the last place
HALF_NOISE_FACTOR = 3  # in 16 bits, where sums are still kept in 32 and thirty such moves would allow anything

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Agreement:
    error: float
    tolerance: float
    output: str = ""

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance


def nudged(name: str, value: torch.Tensor, precision: torch.dtype = torch.float32) -> torch.Tensor:
    signs = torch.rand(value.shape, generator=generator_for(name, 1)) - 0.5
    return value.float() * (1 + 2 * torch.finfo(precision).eps * signs.sign())


@contextlib.contextmanager
def real_port(
    comparison: Comparison, aligned: AlignedPass, weights: Tensors, observed: Observation
) -> Iterator[Tensors]:
    """The results of the user's own module, on the chosen device, with these weights and the reference's draws."""
    port, name = comparison.port, aligned.alignment.pass_name
    # A GPU's fused kernels draw inside themselves, where a draw can't be shared.
    device = "cpu" if aligned.alignment.draws.links else comparison.options.device
    batch = comparison.port_batch(comparison.reference.batch(name))
    with port.on(device):
        port.load(weights)
        # Gradients stay on: without them PyTorch's Transformer takes a path that zeroes padded positions.
        with port.untouched():
            with comparison.shared_draws(name, observed.draws):
                results = run_pass(port, name, {key: value.to(device) for key, value in batch.items()})
            yield results


def port_agreement(comparison: Comparison, aligned: AlignedPass, which: WeightSet) -> Agreement | None:
    """With accepted fixes in force, the port's replay stands in for it. None if there is nothing to compare with."""
    alignment = aligned.alignment
    observed = comparison.reference.observed(alignment.pass_name, which)
    if observed is None or any(link.reference.leaf.name not in observed.draws for link in alignment.draws.links):
        return None
    weights, expected = comparison.weights(which), tensors(observed.outputs)
    precision = comparison.precision
    if alignment.pass_name == "losses":
        goals = [replace(alignment.goals[0], name="total")] if alignment.goals else []
        paths = {"total": "total"}
    else:
        goals = alignment.goals
        paths = inputs.paired_paths(alignment.port.graph, alignment.reference.graph, comparison.input_axes)

    def run(is_nudged: bool) -> Tensors:
        if alignment.diagnoses:
            on = observed_probe(comparison, aligned, which, observed, is_nudged)
            replay = free_run(alignment, on, with_fixes=True)
            return {goal.name: replay.value(goal.end) for goal in goals}
        values = Lazy(weights, lambda key: nudged(key, weights[key], precision)) if is_nudged else weights
        with real_port(comparison, aligned, values, observed) as results:
            return {theirs: _plain(results[ours]) for theirs, ours in paths.items()}

    errors = {goal.name: goal.error for goal in goals}
    return _agreement(run, expected, errors, max(FLOOR, aligned.tolerance), precision)


def twin_agreement(comparison: Comparison, aligned: AlignedPass) -> Agreement | None:
    """Whether the reference's graph, as replayed here, computes what the real framework did."""
    graph = aligned.alignment.reference.graph
    observed = comparison.reference.observed(aligned.alignment.pass_name, "probe")
    if observed is None or any(node.name not in observed.draws for node in graph.leaves("draw")):
        return None

    def run(is_nudged: bool) -> Tensors:
        on = observed_probe(comparison, aligned, "probe", observed, is_nudged)
        return {path: on.value(node) for path, node in graph.outputs.items()}

    errors = dict.fromkeys(graph.outputs, relative_error)
    return _agreement(run, tensors(observed.outputs), errors, 3 * FLOOR, comparison.precision)


def observed_probe(
    comparison: Comparison, aligned: AlignedPass, which: WeightSet, observed: Observation, is_nudged: bool = False
) -> Probe:
    givens = comparison.passes.recordings.givens(aligned.alignment.pass_name, observed, which)
    moved = replace(givens, weight=lambda name: nudged(name, givens.weight(name), comparison.precision))
    return Probe(aligned.alignment.reference, moved if is_nudged else givens)


def _plain(value: torch.Tensor) -> torch.Tensor:
    return (value.float() if value.is_floating_point() else value).detach().cpu()


def _agreement(
    run: Callable[[bool], Tensors],
    expected: Tensors,
    errors: Mapping[str, Callable[[torch.Tensor, torch.Tensor], float]],
    floor: float,
    precision: torch.dtype,
) -> Agreement | None:
    # Where the reference itself is not finite, there is no value to agree with.
    paths = [path for path in errors if not bool(expected[path].isnan().any())]
    if not paths:
        return None
    try:
        values = run(False)
        found = [Agreement(errors[path](values[path], _plain(expected[path])), floor, path) for path in paths]
        if not all(each.holds for each in found):
            again = run(True)
            noise = {path: relative_error(again[path], values[path]) for path in paths}
            noise = {path: value if math.isfinite(value) else 0.0 for path, value in noise.items()}
            factor = NOISE_FACTOR if precision == torch.float32 else HALF_NOISE_FACTOR
            floor = max(floor, torch.finfo(precision).eps)
            found = [replace(each, tolerance=max(floor, factor * noise[each.output])) for each in found]
    except ReplayError:
        return Agreement(math.inf, floor)
    return max(found, key=lambda each: each.error / each.tolerance)
