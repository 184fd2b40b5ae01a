"""A quick look at an edited port: its real results against the reference's, with no recording and no diagnosis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from portproof.checks.comparison import Comparison
from portproof.frontends.pytorch import gradient_values
from portproof.frontends.reference import tensors
from portproof.ir.reference import Observation, PassName, WeightSet
from portproof.mapping.inputs import output_layouts
from portproof.mapping.matching import best_of, relative_error
from portproof.observe import preprocess
from portproof.observe.record import setting
from portproof.observe.record.passes import run_pass
from portproof.observe.record.program import Program
from portproof.project.functions import Functions
from portproof.report.finding import MODEL_CHECKS, Finding
from portproof_shared.pictures import pattern, probe_name
from portproof_shared.probes import sample_elements
from portproof_shared.survey import in_mode

_OUTPUTS, _GRADIENTS = 2e-5, 1e-3
Errors = Callable[[], Iterable[float]]  # of the port in force, for each of the reference's results


@dataclass(frozen=True)
class ErrorScreen:
    errors: Errors
    limit: float
    before: int  # how many results agreed without the edit

    def is_promising(self) -> bool:
        return sum(error <= self.limit for error in self.errors()) > self.before


def screen_for(comparison: Comparison, finding: Finding) -> ErrorScreen | None:
    """On the first results that differ, of those that bear on a finding."""
    for errors, limit in _measures(comparison, finding.check):
        found = list(errors())
        if not all(error <= limit for error in found):
            return ErrorScreen(errors, limit, sum(error <= limit for error in found))
    return None


def _measures(comparison: Comparison, check: str) -> Iterator[tuple[Errors, float]]:
    reference = comparison.reference
    if check == "preprocessing":
        errors = _preprocessing(comparison)
        # Decoders and resizers round to 8 bits, so the right code need not agree closely.
        yield errors, max(1e-3, 0.1 * max((each for each in errors() if each < math.inf), default=0.2))
    elif check in (*MODEL_CHECKS, "state", "losses", "gradients"):
        names: list[PassName] = ["losses"] if check in ("losses", "gradients") else ["eval", "train", "resized"]
        sets: list[WeightSet] = ["built"] if comparison.settings.time else ["probe", "built"]
        for name, which in itertools.product(names, sets):
            if name in reference.passes and (observed := reference.observed(name, which)):
                run = _Pass(comparison, name, which, observed)
                yield (run.gradients, _GRADIENTS) if check == "gradients" else (run.outputs, _OUTPUTS)
        for other in reference.on_other_batches() if check == "losses" else ():
            if observed := other.observed("losses", "probe"):
                yield _Pass(comparison.against(other), "losses", "probe", observed).outputs, _OUTPUTS


def _loaded(comparison: Comparison) -> Functions:
    with setting.building():
        return comparison.project.port.load()


class _Pass:
    def __init__(self, comparison: Comparison, name: PassName, which: WeightSet, observed: Observation) -> None:
        self._comparison, self._name, self._observed = comparison, name, observed
        self._weights = dict(comparison.weights(which))
        self._batch = comparison.port_batch(comparison.reference.batch(name))

    def _run(self) -> tuple[Program, Mapping[str, torch.Tensor]]:
        before = self._comparison.port
        port = Program(_loaded(self._comparison), before.seed, before.target_names)
        # A layer that is put into a Sequential renames those after it.
        names = self._weights if port.built.keys() == self._weights.keys() else port.built
        port.load(dict(zip(names, self._weights.values(), strict=True)))
        with self._comparison.shared_draws(self._name, self._observed.draws):
            return port, run_pass(port, self._name, self._batch)

    def outputs(self) -> Iterator[float]:
        ours = self._run()[1]
        for path, theirs in tensors(self._observed.outputs).items():
            rivals = [ours[path]] if path in ours else ours.values()
            yield min(_error(each.detach(), theirs, self._comparison) for each in rivals)

    def gradients(self) -> Iterator[float]:
        """Of all weights as one, on the elements that the reference stored."""
        (port, terms), comparison = self._run(), self._comparison

        def theirs(name: str) -> torch.Tensor:
            whole = torch.full(comparison.reference.weights[name].shape, math.nan)
            stored = self._observed.gradients.get(name)
            whole.view(-1)[sample_elements(whole.numel())] = (
                0.0 if stored is None else torch.tensor(stored).float().ravel()
            )
            return whole

        ours, expected = gradient_values(port, terms["total"]), comparison.mapping.convert(theirs)
        names = [name for name in expected if port.tensor(name).requires_grad]
        mine = torch.cat([ours.get(name, torch.zeros_like(expected[name])).flatten() for name in names])
        wanted = torch.cat([expected[name].flatten() for name in names])
        yield relative_error(mine[~wanted.isnan()], wanted[~wanted.isnan()])


def _error(ours: torch.Tensor, theirs: torch.Tensor, comparison: Comparison) -> float:
    if theirs.is_floating_point():  # a mask's fill would drown the values
        ours, theirs = (each.float().clamp(-1e8, 1e8).masked_fill(each.abs() >= 1e8, 0) for each in (ours, theirs))
    return best_of(ours, theirs, output_layouts(theirs.shape, ours.shape, comparison.input_axes))[0]


def _preprocessing(comparison: Comparison) -> Errors:
    """On one probe image, or on the first sample if the files are no images."""
    reference = comparison.reference
    samples, plan, survey = reference.survey(training=False)
    name = probe_name("texture", plan.sizes[0]) if plan.sizes else samples[0]

    def errors() -> Iterator[float]:
        with (
            preprocess.as_file(pattern("texture", plan.sizes[0], plan.grey))
            if plan.sizes
            else nullcontext(name) as path
        ):
            ours = preprocess.run(in_mode(_loaded(comparison), False), path)
        used, wanted = (torch.tensor(each.copy()).float()[None] for each in (ours, survey.outputs[name]))
        yield _error(used, wanted, comparison)

    return errors
