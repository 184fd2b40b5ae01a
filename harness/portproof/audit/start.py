"""The script's set-up, judged as the init check judges a port's, but with no reference to say what was meant."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator

import torch
from torch import nn

from portproof.audit.scene import Observer, Scene, TorchCall, Watched
from portproof.checks.init import fresh, loading
from portproof.checks.init.setup import Setup, layer_of
from portproof.observe.events.steps import Step
from portproof.observe.events.tensors import storage_of
from portproof.observe.events.writes import Provenance
from portproof.report.finding import Finding


class StartObserver(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.read_arrays = False  # the script has opened a file of arrays
        self._draws: dict[int, Hashable | None] = {}
        self._feeds: set[tuple[int, int]] = set()
        # For each tensor, the parameters that it passed through last.
        self._latest: weakref.WeakKeyDictionary[torch.UntypedStorage, frozenset[int]] = weakref.WeakKeyDictionary()

    def after_call(self, call: TorchCall) -> None:
        if self.scene.forward is None or len(self.scene.steps.steps) > 1:
            return
        own = frozenset(id(tensor) for tensor in call.inputs if isinstance(tensor, nn.Parameter))
        storages = [storage_of(tensor) for tensor in call.inputs if not isinstance(tensor, nn.Parameter)]
        before = frozenset().union(*(self._latest.get(storage, ()) for storage in storages if storage is not None))
        self._feeds.update((earlier, later) for earlier in before for later in own)
        for output in call.outputs:
            if (storage := storage_of(output)) is not None:
                self._latest[storage] = own or before

    def before_step(self, step: Step) -> None:
        if len(self.scene.steps.steps) == 1:
            self._sample_draws()

    def _sample_draws(self) -> None:
        self._draws = {id(parameter): fresh.fingerprint(parameter) for parameter in self.scene.parameters()}

    def setup(self) -> Setup:
        scene = self.scene
        tensors = scene.tensors()
        names = {id(tensor): name for name, tensor in tensors.items()}
        owners = self._owners()
        feeds = defaultdict(set)
        for earlier, later in self._feeds:
            if earlier in names and later in names and owners.get(earlier) == owners.get(later):
                feeds[layer_of(names[earlier])].add(layer_of(names[later]))
        for layer, following in feeds.items():
            following.discard(layer)
        ran = {id(buffer) for module in scene.called.values() for buffer in module.buffers(recurse=False)}
        in_use = {name: tensor for name, tensor in tensors.items() if id(tensor) in scene.used or id(tensor) in ran}
        return Setup(scene.build, in_use, feeds, self.read_arrays)

    def _owners(self) -> dict[int, int]:
        return {id(p): id(model) for model in reversed(self.scene.models()) for p in model.parameters()}

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        seen = bool(self.setup().tensors)
        yield Watched("init", "loads and initialisers", self._findings(), seen, "No weight was used.")

    def _findings(self) -> Iterator[Finding]:
        setup = self.setup()
        if lost := [each for each in loading.overwrites(setup, setup.tensors) if not loading.is_new_head(setup, each)]:
            yield loading.init_after_load(lost)
        for skip in loading.skips(setup):
            if names := loading.evidently_skipped(setup, skip):
                yield loading.load_skipped(skip, names)
        yield from fresh.uninitialised(setup)
        if not self.scene.steps.steps:
            self._sample_draws()
        # A copy that is another model (a teacher, a target network, a moving average) is meant to start equal.
        owners = self._owners()
        draws = {
            name: (owners.get(id(tensor)), draw)
            for name, tensor in setup.tensors.items()
            if tensor.requires_grad
            and self.scene.build.origin(tensor) == Provenance.RANDOM
            and any(id(tensor) in event.reached for event in self.scene.steps.backwards)
            and (draw := self._draws.get(id(tensor)))
        }
        if groups := fresh.clones(setup, draws):
            yield fresh.init_cloned(setup, groups)
