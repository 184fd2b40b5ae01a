"""The init check: the port's set-up, held to the reference's."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from portproof.checks.init import distribution, fresh, loading, values
from portproof.checks.init.distribution import Draw
from portproof.checks.init.initialisers import matching_call
from portproof.checks.init.setup import Setup, layer_of, layers_of
from portproof.checks.init.starts import Example, Kind, other_start
from portproof.checks.init.timeline import timeline
from portproof.observe.events.writes import Origin
from portproof.report.finding import Finding, Outcome
from portproof.report.text import counted

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

_LARGE = 2**20  # cells; putting more than this in the port's order is slow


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
        findings = [
            replace(finding, reference=tuple(dict.fromkeys(self.pairs[name][0] for name in finding.port)))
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
        explained = {name for overwrite in lost for name in overwrite.names}
        left = dict.fromkeys(name for name in wrong if name not in explained)
        for skip in loading.skips(setup):
            evident = () if self.pretrained else loading.evidently_skipped(setup, skip)
            if names := tuple(name for name in skip.names if name in left) or evident:
                yield loading.load_skipped(skip, names)
                for name in names:
                    left.pop(name, None)
        loaded = dict.fromkeys(name for name in left if setup.is_loaded(name) and not self._came_built(name))
        if loaded:
            yield values.weights_differ(setup, list(loaded), self._expected)
        absent = [name for name in left if name not in loaded]
        frozen = {layer_of(name) for name in absent if setup.is_frozen(name)}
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
        port, tensors = self.comparison.port, self.setup.tensors
        modules = dict(port.model.named_modules())
        kinds: dict[type, Kind] = defaultdict(Kind)
        for path, module in modules.items():
            kinds[type(module)].layers[path] = module
        for name in names:
            path, _, role = name.rpartition(".")
            if not tensors[name].numel() or any(link.role == "fold" for link in self.mapping.of_port(name)):
                continue
            example, differs = self._start(name)
            kind = kinds[type(modules[path])]
            if differs or self.setup.is_parameter(name):
                call = matching_call(example.reference, tuple(tensors[name].shape), f"layer.{role}")
                kind.calls.setdefault(path, {})[role] = call
            if differs:
                kind.wrong.append(name)
                if tensors[name].numel() > tensors[kind.examples.setdefault(role, example).name].numel():
                    kind.examples[role] = example
        for kind in kinds.values():
            if kind.wrong:
                yield other_start(kind, port, self.setup, self.comparison.options.pictures)

    def _start(self, name: str) -> tuple[Example, bool]:
        """A sample of both sides' values, and whether they start differently."""
        actual, (link, *others) = self._actual(name), self.mapping.of_port(name)
        is_plain = not others and (link.factor, link.offset) == (1, 0) and link.reference.leaf.size == actual.numel()
        in_order = not is_plain or actual.numel() <= _LARGE
        expected = self._expected(name) if in_order else self._built(link.reference.leaf.name)
        example = Example(name, Draw.of(expected), Draw.of(actual))
        if self._is_second(name) or (actual.numel() == 1 and values.agree(expected, actual)):
            return example, False
        if in_order and example.reference.is_constant and len(example.reference.constants) > 1:
            # The right constants may be in the wrong cells, as when another gate gets the forget bias.
            return example, not torch.allclose(actual.float(), expected.float(), rtol=1e-2)
        is_random = self.setup.log.origin(self.setup.tensors[name]) == Origin.RANDOM
        return example, distribution.differ(example.reference, example.port, is_random)
