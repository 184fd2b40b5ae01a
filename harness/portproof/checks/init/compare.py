"""The init check: the port's set-up, held to the reference's."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from portproof.checks.init import distribution, fresh, loading, values
from portproof.checks.init.distribution import Draw
from portproof.checks.init.setup import Setup, layer_of, layers_of
from portproof.checks.init.timeline import timeline
from portproof.report.finding import Finding, Outcome
from portproof.report.text import counted
from portproof.watch.writes import DEFAULT_INITIALISER, Origin

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison


@dataclass(frozen=True)
class Mismatch:
    name: str
    reference: Draw
    port: Draw


def check(comparison: Comparison) -> Outcome:
    return _Check(comparison).outcome()


class _Check:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.mapping, port = comparison.mapping, comparison.port
        self.pairs = {name: sources for name, sources in self.mapping.pairs.items() if sources and name in port.built}
        tensors = {name: port.tensor(name) for name in port.built if name in self.pairs}
        chain = {earlier: (later,) for earlier, later in itertools.pairwise(layers_of(tensors))}
        # Where the reference loads, an array is a load; elsewhere it may be an initialiser written in NumPy.
        self.setup = Setup(comparison.build_log, tensors, chain, arrays_are_loads=True)
        self.unaided = replace(self.setup, arrays_are_loads=False)
        weights = comparison.reference.weights
        self.pretrained = [name for name in tensors if any(weights[source].loaded for source in self.pairs[name])]

    def outcome(self) -> Outcome:
        setup = self.setup
        findings = fresh.uninitialised(setup)
        settled = {name for finding in findings for name in finding.port}
        wrong = [name for name in self.pretrained if not values.agree(self._expected(name), self._actual(name))]
        findings += self._lost_weights([name for name in wrong if name not in settled])
        settled |= {*self.pretrained, *(name for finding in findings for name in finding.port)}
        drawn = [name for name in setup.tensors if name not in settled]
        findings += self._clones(drawn)
        findings += self._distributions(drawn)
        layers = self.comparison.reference.weights
        findings = [
            replace(finding, reference=tuple(dict.fromkeys(layers[self.pairs[n][0]].layer for n in finding.port)))
            for finding in findings
        ]
        return Outcome(findings, loads=timeline(setup))

    def _built(self, name: str) -> torch.Tensor:
        return torch.as_tensor(self.comparison.reference.value(name, "built"))

    def _expected(self, name: str) -> torch.Tensor:
        expected = self.mapping.value(name, self._built)
        return torch.zeros_like(expected) if self._is_second(name) else expected

    def _is_second(self, name: str) -> bool:
        return all(link.role == "second" for link in self.mapping.of_port(name))

    def _actual(self, name: str) -> torch.Tensor:
        """Two biases that stand for one count as their sum, whichever of them holds what."""
        built = self.comparison.port.built
        if self._is_second(name):
            return torch.zeros_like(built[name])
        links = self.mapping.of_reference(self.pairs[name][0])
        seconds = {link.port.leaf.name for link in links if link.role == "second"}
        return sum((built[other] for other in seconds if self._is_second(other)), built[name].detach())

    def _lost_weights(self, wrong: list[str]) -> Iterator[Finding]:
        setup = self.setup
        lost = loading.overwrites(setup, wrong)
        if not self.pretrained:
            lost = loading.overwrites(self.unaided, setup.tensors)
            lost = [overwrite for overwrite in lost if not loading.is_new_head(self.unaided, overwrite)]
        if lost:
            yield loading.init_after_load(lost)
        wrong = [name for name in wrong if not any(name in overwrite.names for overwrite in lost)]
        for skip in loading.skips(setup):
            evident = () if self.pretrained else loading.evidently_skipped(setup, skip)
            if names := tuple(name for name in skip.names if name in wrong) or evident:
                yield loading.load_skipped(skip, names)
                wrong = [name for name in wrong if name not in names]
        loaded = [name for name in wrong if setup.is_loaded(name) and not self._came_built(name)]
        if loaded:
            yield values.weights_differ(setup, {name: self._expected(name) for name in loaded})
        absent = [name for name in wrong if name not in loaded]
        frozen = layers_of(name for name in absent if setup.is_frozen(name))
        for is_frozen in (True, False):
            if names := tuple(name for name in absent if (layer_of(name) in frozen) == is_frozen):
                yield self._not_loaded(names, is_frozen)

    def _came_built(self, name: str) -> bool:
        """A live model's values were set before the watch began, by who knows what."""
        return all(write.action == "copy.deepcopy" for write in self.setup.history(name))

    def _not_loaded(self, names: tuple[str, ...], is_frozen: bool) -> Finding:
        then = ", and freezes them at their initial values" if is_frozen else ""
        return Finding(
            "load-skipped" if is_frozen else "not-loaded",
            "error" if is_frozen else "warning",
            "init",
            f"The reference loads {counted(len(names), 'tensor')} that the port does not{then}.",
            fix="Write them with `portproof export FOLDER -o weights.safetensors`, and load that file in build().",
            confirmed=True,
            port=names,
            where=(self.comparison.port.functions.place("build"), *self.comparison.port.constructed(names[0])),
            reference_does="starts from loaded values",
        )

    def _clones(self, names: list[str]) -> Iterator[Finding]:
        draws = {name: fresh.draw_of(self.setup.tensors[name]) for name in names if self.setup.is_parameter(name)}
        groups = [
            group
            for group in fresh.clones(self.setup, draws)
            if len({fresh.draw_of(self._expected(name)) for name in group}) > 1
        ]
        if groups:
            yield fresh.init_cloned(self.setup, groups)

    def _distributions(self, names: list[str]) -> Iterator[Finding]:
        modules = dict(self.comparison.port.model.named_modules())
        kinds: dict[str, list[Mismatch]] = defaultdict(list)
        for name in names:
            links = self.mapping.of_port(name)
            if self._is_second(name) or any(link.role == "fold" for link in links):
                continue
            actual = self._actual(name)
            is_whole = len(links) == 1 and (links[0].factor, links[0].offset) == (1, 0)
            # The order of the cells doesn't matter here, and putting a large kernel in order is slow.
            unordered = self._built(self.pairs[name][0]) if is_whole and actual.numel() > 2**20 else None
            fits = unordered is not None and unordered.numel() == actual.numel()
            expected = unordered if unordered is not None and fits else self._expected(name)
            if not actual.numel() or (not fits and values.agree(expected, actual)):
                continue
            mismatch = Mismatch(name, Draw.of(expected), Draw.of(actual))
            is_random = self.setup.log.origin(self.setup.tensors[name]) == Origin.RANDOM
            if distribution.differ(mismatch.reference, mismatch.port, is_random):
                kinds[type(modules.get(name.rpartition(".")[0])).__name__].append(mismatch)
        for kind, mismatches in kinds.items():
            yield self._other_distribution(kind, mismatches)

    def _other_distribution(self, kind: str, mismatches: list[Mismatch]) -> Finding:
        tensors = self.setup.tensors
        examples: dict[str, Mismatch] = {}  # the largest weight, the largest bias and so on
        for mismatch in sorted(mismatches, key=lambda mismatch: -tensors[mismatch.name].numel()):
            examples.setdefault(mismatch.name.rpartition(".")[2], mismatch)
        calls = [
            distribution.matching_call(example.reference, tuple(tensors[example.name].shape), f"layer.{role}")
            for role, example in examples.items()
        ]
        first = next(iter(examples.values()))
        initialised = [write for write in self.setup.history(first.name)[-1:] if write.action != DEFAULT_INITIALISER]
        shown = list(examples.items())[:2]
        layers = layers_of(mismatch.name for mismatch in mismatches)
        pictures = self.comparison.options.pictures
        return Finding(
            "init-distribution",
            "warning",
            "init",
            f"{counted(len(layers), kind + ' layer')} {'starts' if len(layers) == 1 else 'start'} "
            "from another distribution than the reference's.",
            fix="\n".join([f"Initialise as the reference does; for {layer_of(first.name)}:", *calls]),
            confirmed=True,
            port=tuple(mismatch.name for mismatch in mismatches),
            where=initialised[0].places if initialised else self.comparison.port.constructed(first.name),
            port_does="; ".join(f"{role}: {example.port}" for role, example in shown),
            reference_does="; ".join(f"{role}: {example.reference}" for role, example in shown),
            evidence={"histograms": distribution.histograms(first.reference, first.port)} if pictures else {},
        )
