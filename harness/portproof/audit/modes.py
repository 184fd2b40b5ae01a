"""Training in evaluation mode, and evaluating in training mode."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from portproof.audit.losses import LOSSES
from portproof.audit.scene import NO_MODEL, NO_VALIDATION, Forward, Observer, Scene, TorchCall, Watched
from portproof.ir.place import Place
from portproof.observe.events.steps import Step
from portproof.observe.events.writes import Provenance
from portproof.observe.record.places import user_places
from portproof.report.finding import Finding

_METRICS = LOSSES | {"argmax", "topk", "eq"}
_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"})


@dataclass(eq=False)
class ModedForward:
    """One forward, and its layers whose behaviour depends on the mode."""

    forward: Forward
    training: bool
    passes_before: int
    switched_at: tuple[Place, ...]
    resting: list[nn.Module] = field(default_factory=list)  # in evaluation mode, on the gradient's path
    active: list[nn.Module] = field(default_factory=list)  # in training mode
    stuck_at: tuple[Place, ...] = ()  # a dropout call that is on although its module is in evaluation mode


class Modes(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._switched: dict[int, tuple[Place, ...]] = {}
        self._run: ModedForward | None = None
        self._unstepped: list[ModedForward] = []
        self._trained: set[int] = set()
        self._evaluated: set[int] = set()
        self._in_eval: list[ModedForward] = []
        self._scored: list[ModedForward] = []
        self._unscored: ModedForward | None = None

    def switch(self, train: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Wraps `Module.train`."""
        self._switched[id(module)] = user_places()
        return train(module, *args, **kwargs)

    def before_forward(self, forward: Forward) -> None:
        switched = self._switched.get(id(forward.module), ())
        self._run = ModedForward(forward, forward.module.training, len(self.scene.steps.backwards), switched)
        self._unscored = None

    def after_module(self, module: nn.Module, outputs: list[torch.Tensor]) -> None:
        if self._run and _depends_on_mode(module):
            self._add(self._run, module, module.training, outputs)

    def _add(self, run: ModedForward, module: nn.Module, training: bool, outputs: list[torch.Tensor]) -> None:
        if training:
            run.active.append(module)
        elif any(output.requires_grad for output in outputs):
            run.resting.append(module)

    def after_call(self, call: TorchCall) -> None:
        if self._run and call.name in _DROPOUTS and call.argument(1, "p", 0.5) > 0:
            module, training = self.scene.stack[-1], call.argument(2, "training", call.kwargs.get("train", True))
            self._add(self._run, module, training, call.outputs)
            if training and not module.training:
                self._run.stuck_at = call.places
        elif self._unscored and (call.name in _METRICS or (call.name == "max" and len(call.outputs) == 2)):
            self._scored.append(self._unscored)
            self._unscored = None

    def after_forward(self, forward: Forward, outputs: list[torch.Tensor]) -> None:
        run, self._run = self._run, None
        self.pin(outputs, run)
        if not forward.with_gradients:
            self._evaluated.add(id(forward.module))
        if run and run.active and not forward.with_gradients:
            self._unscored = run

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        self._unstepped += dict.fromkeys(self.pinned(nodes))
        self._unscored = None

    def before_step(self, step: Step) -> None:
        for module in dict.fromkeys(run.forward.module for run in self._unstepped):
            if any(id(parameter) in step.with_gradient for parameter in module.parameters()):
                runs = [run for run in self._unstepped if run.forward.module is module]
                self._unstepped = [run for run in self._unstepped if run.forward.module is not module]
                self._trained.add(id(module))
                if all(self._wrongly_resting(run) for run in runs):
                    self._in_eval.append(runs[0])

    def _wrongly_resting(self, run: ModedForward) -> list[nn.Module]:
        """Inside a model that trains, only a norm with no statistics to rest on: the rest is frozen on purpose."""
        if not run.training:
            return run.resting
        return [
            norm
            for norm in run.resting
            if isinstance(norm, _NormBase)
            and norm.running_mean is not None
            and self.scene.build.origin(norm.running_mean) == Provenance.CONSTANT
            and not norm.num_batches_tracked
            and any(parameter.requires_grad for parameter in norm.parameters())
        ]

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        yield Watched("forward", "the mode of training passes", self._trains_resting(), bool(self._trained), NO_MODEL)
        seen = not self._trained.isdisjoint(self._evaluated)
        yield Watched("forward", "the mode of validation passes", self._scores_training(), seen, NO_VALIDATION)

    def _trains_resting(self) -> Iterator[Finding]:
        log = self.scene.steps
        if self._in_eval:
            run = self._in_eval[0]
            layers = self._wrongly_resting(run)
            switched = self._switched.get(id(layers[0]), ()) if layers and run.training else run.switched_at
            yield self._finding(
                f"{len(self._in_eval)} of {len(log.steps)} training steps run in evaluation mode: "
                "dropout is off, and batch norms neither use nor learn the batch's statistics.",
                "Call model.train() before training, and again after each validation.",
                layers,
                (*switched[:1], *run.forward.places[:1], *switched[1:], *run.forward.places[1:]),
            )

    def _scores_training(self) -> Iterator[Finding]:
        log = self.scene.steps
        for run in self._scored:
            # What runs beside every training pass (a teacher, pseudo-labels) is part of training, not validation.
            occasions = {other.passes_before for other in self._scored if other.forward.places == run.forward.places}
            if id(run.forward.module) not in self._trained or 3 * len(occasions) > len(log.backwards):
                continue
            if run.training:
                yield self._finding(
                    "The model is scored without gradients but in training mode: "
                    "dropout is on, and batch norms learn from these batches.",
                    "Call model.eval() before validating, and model.train() afterwards.",
                    run.active,
                    run.forward.places,
                )
                return
            if run.stuck_at:
                yield self._finding(
                    "Dropout stays on in evaluation mode.",
                    "Pass training=self.training to F.dropout, or use nn.Dropout.",
                    run.active,
                    run.stuck_at,
                )
                return

    def _finding(self, message: str, fix: str, layers: list[nn.Module], where: tuple[Place, ...]) -> Finding:
        names = self.scene.module_names()
        port = tuple(dict.fromkeys(names.get(id(layer), type(layer).__name__) for layer in layers))
        return Finding("mode", "error", "forward", message, fix, confirmed=True, port=port, where=where)


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, _NormBase):
        return module.track_running_stats
    if isinstance(module, _DropoutNd):
        return module.p > 0
    if isinstance(module, (nn.MultiheadAttention, nn.RNNBase)):
        return module.dropout > 0
    return bool(getattr(module, "drop_prob", 0))  # the usual name in drop path
