"""The init check: the port's set-up, held to the reference's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from portproof.checks.init import fresh, loading, values
from portproof.checks.init.distribution import StartingValues, gap
from portproof.checks.init.initialisers import matching_call
from portproof.checks.init.setup import Setup, layer_of, layers_of
from portproof.checks.init.starts import Start, other_starts
from portproof.checks.init.timeline import timeline
from portproof.ir.reference import WeightSet
from portproof.ledger.ledger import Obligation
from portproof.observe.events.writes import Provenance
from portproof.report.finding import Finding, Outcome
from portproof.report.text import counted, some_of

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

_WRITTEN, _KEPT, _OWN = "every parameter is written", "loads arrive and stay", "layers start from samples of their own"
_LARGE = 2**20  # elements; putting more than this in the port's order is slow


def declare(comparison: Comparison) -> None:
    """Each weight's starting values join these once the mapping says which weight it stands for."""
    for subject in (_WRITTEN, _KEPT):
        if isinstance(comparison.project.port.live, torch.nn.Module):
            comparison.ledger.skip("init", subject, "The model was built unwatched. Pass the function that builds it.")
        else:
            comparison.ledger.owe("init", subject)
    if comparison.settings.port.inference:
        comparison.ledger.skip("init", "how the weights that are not loaded start", "The port is for inference only.")
    else:
        comparison.ledger.owe("init", _OWN)


def check(comparison: Comparison) -> Outcome:
    return _Check(comparison).run()


class _Check:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.ledger = comparison, comparison.ledger
        self.mapping, port = comparison.mapping, comparison.port
        self.pairs = {name: sources for name, sources in self.mapping.pairs.items() if sources and name in port.built}
        tensors = {name: port.tensor(name) for name in port.built if name in self.pairs}
        chain = {earlier: (later,) for earlier, later in itertools.pairwise(layers_of(tensors))}
        # Where the reference loads, an array is a load; elsewhere it may be an initialiser written in NumPy.
        self.setup = Setup(comparison.build_log, tensors, chain, arrays_are_loads=True)
        self.sources = {name: [comparison.reference.weights[key] for key in self.pairs[name]] for name in tensors}
        self.pretrained = [name for name in tensors if any(weight.loaded for weight in self.sources[name])]
        self.outcome = Outcome(loads=timeline(self.setup))

    def run(self) -> Outcome:
        self._list_unpaired()
        wrong = [name for name in self.pretrained if not self._is_as_loaded(name)]
        self._observed(_WRITTEN, fresh.uninitialised(self.setup, self._matching_call))
        unwritten = self._blamed()
        events, left = self._lost_in_loading([name for name in wrong if name not in unwritten])
        self._observed(_KEPT, events)
        settled = self._blamed()
        loaded = [name for name in left if self.setup.is_loaded(name) and not self._came_built(name)]
        if loaded:
            self.outcome.findings.append(values.weights_differ(self.setup, loaded, self._expected))
        absent = [name for name in left if name not in loaded]
        self.outcome.findings += self._not_loaded(absent)
        # What the port doesn't load it trains from scratch, so its start matters whatever the reference loads.
        settled |= set(self.pretrained).difference(absent)
        unloaded = [name for name in self.setup.tensors if name not in settled]
        self.outcome.findings = [
            finding.explaining(*(self._loaded_entry(name) for name in finding.port if name in wrong))
            for finding in self.outcome.findings
        ]
        if not self.comparison.settings.port.inference:
            self._observed(_OWN, self._clones(unloaded))
            self._distributions(unloaded)
        self.outcome.findings = [
            replace(finding, reference=tuple(dict.fromkeys(self.pairs[name][0] for name in finding.port)))
            for finding in self.outcome.findings
        ]
        return self.outcome

    def _blamed(self) -> set[str]:
        return {name for finding in self.outcome.findings for name in finding.port}

    def _observed(self, subject: str, findings: list[Finding]) -> None:
        if findings or any(each.key[1] == subject for each in self.ledger.of("init")):
            self.outcome.observed(self.ledger.owe("init", subject), findings)

    def _list_unpaired(self) -> None:
        weights = self.comparison.reference.weights
        unpaired = [
            name for name, weight in weights.items() if weight.trainable and not self.mapping.of_reference(name)
        ]
        if unpaired and not self.pairs:
            self.ledger.owe("init", "the starting values").leave("No weight of the port was mapped to the reference's.")
        elif unpaired:
            reason = "No weight of the port stands for it in the passes that were compared."
            self.ledger.skip("init", f"the start of {some_of(unpaired)}", reason)

    def _loaded_entry(self, name: str) -> Obligation:
        return self.ledger.owe("init", f"{name}, as loaded")

    def _is_as_loaded(self, name: str) -> bool:
        actual, expected = self._actual(name), self._expected(name, "known")
        if expected.isnan().any():
            unknown = expected.isnan() & ~self._expected(name).isnan()
            if unknown.all():
                self.ledger.skip("init", f"{name}, as loaded", "The lock holds too little of what it is computed from.")
                return True
            actual, expected = actual[~unknown], expected[~unknown]
        return self._loaded_entry(name).compare(actual.float(), expected.float(), values.limit(actual, expected))

    def _expected(self, name: str, which: WeightSet = "built") -> torch.Tensor:
        expected = self.mapping.value(name, lambda key: torch.as_tensor(self.comparison.reference.value(key, which)))
        return torch.zeros_like(expected) if self._is_second(name) else expected

    def _matching_call(self, name: str) -> str:
        expected = self._expected(name, "initial")
        return matching_call(StartingValues.of(expected), tuple(expected.shape))

    def _is_second(self, name: str) -> bool:
        return all(link.role == "second" for link in self.mapping.of_port(name))

    def _actual(self, name: str) -> torch.Tensor:
        """Two biases that stand for one count as their sum, whichever of them holds what."""
        built = self.comparison.port.built
        if self._is_second(name):
            return torch.zeros_like(built[name])
        links = self.mapping.of_reference(self.pairs[name][0])
        seconds = {link.port.leaf.name for link in links if link.role == "second"}
        return sum((built[other] for other in seconds if self._is_second(other)), built[name]).detach()

    def _lost_in_loading(self, wrong: list[str]) -> tuple[list[Finding], list[str]]:
        """The loads that were overwritten or skipped, and the wrong tensors that neither explains."""
        setup = self.setup
        # A reference that only holds constant tables says nothing of which learnt weights are to be loaded.
        is_guided = any(setup.is_parameter(name) for name in self.pretrained)
        lost = loading.overwrites(setup, wrong)
        if not is_guided:
            unaided = replace(setup, arrays_are_loads=False)
            others = loading.overwrites(unaided, [name for name in setup.tensors if name not in self.pretrained])
            lost += [overwrite for overwrite in others if not loading.is_new_head(unaided, overwrite)]
        findings = [loading.init_after_load(lost)] if lost else []
        left = set(wrong).difference(*(overwrite.names for overwrite in lost))
        for skip in loading.skips(setup):
            evident = () if is_guided else loading.evidently_skipped(setup, skip)
            if names := tuple(name for name in skip.names if name in left) or evident:
                findings.append(loading.load_skipped(skip, names))
                left -= set(names)
        return findings, [name for name in wrong if name in left]

    def _came_built(self, name: str) -> bool:
        """A live model's values were set before the watch began, by who knows what."""
        return all(write.action == "copy.deepcopy" for write in self.setup.history(name))

    def _not_loaded(self, absent: list[str]) -> Iterator[Finding]:
        frozen, port = {layer_of(name) for name in absent if self.setup.is_frozen(name)}, self.comparison.port
        for is_frozen in (True, False):
            if names := tuple(name for name in absent if (layer_of(name) in frozen) == is_frozen):
                then = ", and freezes them at their initial values" if is_frozen else ""
                yield Finding(
                    "load-skipped" if is_frozen else "not-loaded",
                    "error" if is_frozen else "warning",
                    "init",
                    f"The reference loads {counted(len(names), 'tensor')} that the port does not{then}.",
                    fix="Write them with `portproof export FOLDER -o weights.safetensors`, "
                    "and load that file in build().",
                    confirmed=True,
                    port=names,
                    where=(port.functions.place("build"), *port.constructed(names[0])),
                    reference_does="starts from loaded values",
                )

    def _clones(self, names: list[str]) -> list[Finding]:
        tensors = self.setup.tensors
        marks = {name: fresh.fingerprint(tensors[name]) for name in names if self.setup.is_parameter(name)}
        groups = [
            group
            for group in fresh.clones(self.setup, marks)
            if len({fresh.fingerprint(self._expected(name, "initial")) for name in group}) > 1
        ]
        return [fresh.init_cloned(self.setup, groups)] if groups else []

    def _distributions(self, names: list[str]) -> None:
        unknown = [name for name in names if not all(weight.has_initial for weight in self.sources[name])]
        if unknown:
            reason = "The reference only loads these, so what its initialisers would give is not known."
            self.ledger.skip("init", f"the starting distribution of {some_of(unknown)}", reason)
        starts = [
            self._start(name)
            for name in names
            if name not in unknown and self.setup.tensors[name].numel()
            if not any(link.role == "fold" for link in self.mapping.of_port(name))
        ]
        for finding in other_starts(starts, self.comparison.port, self.setup, self.comparison.options.pictures):
            self.outcome.findings.append(finding.explaining(*map(self._start_entry, finding.port)))

    def _start_entry(self, name: str) -> Obligation:
        return self.ledger.owe("init", f"{name}, its starting distribution")

    def _start(self, name: str) -> Start:
        actual, (link, *others) = self._actual(name), self.mapping.of_port(name)
        is_plain = not others and (link.factor, link.offset) == (1, 0) and link.reference.leaf.size == actual.numel()
        if in_order := not is_plain or actual.numel() <= _LARGE:
            expected = self._expected(name, "initial")
        else:
            expected = torch.as_tensor(self.comparison.reference.value(link.reference.leaf.name, "initial"))
            expected = expected if expected.shape == actual.shape else expected.movedim(-1, 0)
        reference, port = StartingValues.of(expected), StartingValues.of(actual)
        entry = self._start_entry(name)
        if self._is_second(name) or (in_order and reference.is_constant and len(reference.constants) > 1):
            # The right constants may be in the wrong places, as when another gate gets the forget bias.
            agrees = entry.compare(actual.float(), expected.float(), 1e-3)
        else:
            is_random = self.setup.log.origin(self.setup.tensors[name]) == Provenance.RANDOM
            agrees = entry.hold(gap(reference, port, is_random), 1.0)
        return Start(name, reference, port, agrees)
