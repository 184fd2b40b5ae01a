"""What every check is given: both sides, built and aligned, and the findings so far."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from portproof.checks.diagnostician import Diagnostician
from portproof.checks.passes import Passes
from portproof.checks.recordings import Recordings
from portproof.frontends.reference import Reference, tensors
from portproof.ir.reference import PassName, WeightSet
from portproof.ledger.entry import Key
from portproof.ledger.ledger import Ledger
from portproof.mapping.mapping import WeightMapping
from portproof.observe.events.build import BuildLog
from portproof.observe.record.draws import SharedDraws
from portproof.observe.record.program import Program, coarsest
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report.accept import accepted_reason
from portproof.report.finding import Finding
from portproof_shared.lazy import Lazy


class Comparison:
    def __init__(
        self,
        project: Project,
        options: Options,
        reference: Reference,
        port: Program,
        log: BuildLog,
        diagnostician: Diagnostician,
        passes: type[Passes] = Passes,
    ) -> None:
        self.project, self.settings, self.options = project, project.settings, options
        self.reference, self.port, self.build_log = reference, port, log
        self.diagnostician = diagnostician
        self.passes = passes(reference, port, project.settings, options.seed, diagnostician)
        self.ledger = Ledger()
        self.input_transform: Mapping[str, Any] | None = None  # what `passes.feed` does, if anything
        self.findings: list[Finding] = []  # of the checks so far, which only add to it

    @property
    def mapping(self) -> WeightMapping:
        return self.passes.mapping

    @mapping.setter
    def mapping(self, mapping: WeightMapping) -> None:
        self.passes.mapping = mapping

    @property
    def input_axes(self) -> dict[str, tuple[int, ...]]:
        """For each input and target that has been tried: the order of the reference's axes that the port takes."""
        return self.passes.axes

    @property
    def precision(self) -> torch.dtype:
        """The coarser of the types in which the two real models compute."""
        return coarsest((self.port.precision, self.reference.precision))

    def against(self, reference: Reference) -> Comparison:
        """The same comparison, with its ledger and its mapping, against the reference on another batch."""
        other = copy.copy(self)
        other.reference, other.passes = reference, copy.copy(self.passes)
        other.passes.reference, other.passes.aligned = reference, dict(self.passes.aligned)
        other.passes.recordings = Recordings(reference, self.options.seed)
        return other

    def port_batch(self, batch: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
        return self.passes.port_batch(batch)

    def weights(self, which: WeightSet) -> Mapping[str, torch.Tensor]:
        """Every weight of the port: the reference's, converted; zero for a spare bias; else as the port built it."""
        values = dict(self.port.built)
        for aligned in self.passes.aligned.values():
            for unit in aligned.alignment.port.units:
                spare = [elements.leaf.name for elements in unit.bias if unit in aligned.alignment.pairer.partners]
                values |= {name: torch.zeros_like(values[name]) for name in spare}
        paired = self.mapping.convert(lambda name: self.passes.recordings.weight(name, which))
        return Lazy(values, lambda name: paired[name] if name in paired else values[name])

    def shared_draws(
        self, name: PassName, draws: Mapping[str, np.ndarray]
    ) -> contextlib.AbstractContextManager[object]:
        """Inside, one run of this pass by the real port uses these draws of the reference's."""
        aligned, theirs = self.passes.aligned.get(name), tensors(draws)
        if aligned is None or not aligned.alignment.draws.links:
            return contextlib.nullcontext()
        mapping = aligned.alignment.draws
        known = [key for key, sources in mapping.pairs.items() if all(source in theirs for source in sources)]
        return SharedDraws({int(key): mapping.value(key, theirs.__getitem__) for key in known})

    def fails(self, findings: Iterable[Finding]) -> bool:
        """Whether any of these is an error that the user has not accepted."""
        return any(each.severity == "error" and not accepted_reason(each, self.settings) for each in findings)

    def differing(self, *checks: str) -> set[Key]:
        """What these checks have measured and not found to agree."""
        owed = self.ledger.of(*checks)
        return {each.key for each in owed if each.entry.error is not None and not each.agrees}
