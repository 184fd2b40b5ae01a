"""Weights that never change: in no optimizer, cut off from the loss, or frozen before they learnt anything."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.autograd.graph import Node

from portproof.audit.scene import NO_BACKWARD, TOO_FEW, Observer, Scene, TorchCall, Watched, graph_behind
from portproof.audit.start import StartObserver
from portproof.checks.init.setup import Setup, layer_of
from portproof.ir.place import Place
from portproof.observe.events.order import not_optimized, order_findings
from portproof.observe.events.steps import Step, parameters_of
from portproof.observe.events.tensors import checksum
from portproof.observe.events.writes import Provenance
from portproof.report.finding import Finding
from portproof.report.text import counted

_FLAT = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn"})  # a gradient passes, but it is zero
_ZEROS = "zeros"
_FEWEST_PASSES = 10  # before an optimizer that has not stepped counts as forgotten


@dataclass
class GradientStop:
    """A call that gradients don't pass, and the parameters behind it."""

    name: str
    places: tuple[Place, ...]
    in_model: bool
    behind: frozenset[int]
    passes: set[int] = field(default_factory=set)


@dataclass
class ParameterUse:
    """How a parameter was computed with."""

    places: tuple[Place, ...]
    passes: set[int] = field(default_factory=set)
    training: bool = False  # ever by a module in training mode


class Learning(Observer):
    def __init__(self, scene: Scene, start: StartObserver) -> None:
        super().__init__(scene)
        self._start = start
        self._cuts: dict[tuple[str, tuple[Place, ...], tuple[int, ...]], GradientStop] = {}
        self._uses: dict[int, ParameterUse] = {}
        self._switched_off: tuple[Place, ...] = ()
        self._checksums: dict[int, int] = {}
        self._frozen_at: dict[int, tuple[Place, ...]] = {}
        self._had_gradient = False

    def before_call(self, call: TorchCall) -> None:
        if call.name == "set_grad_enabled" and not call.args[0] and torch.is_grad_enabled():
            self._switched_off = call.places
        elif call.name == "requires_grad" and not call.argument(1, "requires_grad", True):
            self._frozen_at[id(call.args[0])] = call.places

    def after_call(self, call: TorchCall) -> None:
        scene, enabled = self.scene, torch.is_grad_enabled()
        if not enabled and scene.forward is None:
            return
        passes = len(scene.steps.backwards)
        parameters = [id(tensor) for tensor in call.inputs if id(tensor) in scene.used]
        for key in parameters:
            use = self._uses.setdefault(key, ParameterUse(call.places))
            use.passes.add(passes)
            use.training |= not scene.stack or scene.stack[-1].training
        sources = [tensor for tensor in call.inputs if tensor.requires_grad]
        if sources and (call.name in _FLAT or not any(output.requires_grad for output in call.outputs)):
            name, places = (call.name, call.places) if enabled else ("no_grad", self._switched_off)
            site = (name, call.places, tuple(parameters))
            behind = self._cuts[site].behind if site in self._cuts else frozenset()
            cut = self._cuts.setdefault(site, GradientStop(name, places, scene.forward is not None, behind))
            if len(cut.passes - {passes}) < 2:  # one line may serve many layers, but the passes are alike
                cut.behind |= {*map(id, sources), *(id(getattr(n, "variable", None)) for n in graph_behind(sources))}
            cut.passes.add(passes)

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        held = {id(parameter) for step in self.scene.steps.steps for parameter in parameters_of(step.optimizer)}
        for key, parameter in self.scene.used.items():
            if key not in held and key not in self._checksums and parameter.requires_grad:
                self._checksums[key] = checksum(parameter)

    def before_step(self, step: Step) -> None:
        self._had_gradient |= any(parameter.grad is not None for parameter in parameters_of(step.optimizer))

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        scene, log = self.scene, self.scene.steps
        setup = self._start.setup()
        is_judged = bool(log.backwards) and (crash is None or bool(log.steps))
        reaching = self._unreached(setup) if log.steps else ()
        yield Watched("gradients", "each optimized weight gets one", reaching, bool(log.backwards), NO_BACKWARD)
        left_out = self._left_out(setup) if is_judged else ()
        yield Watched("updates", "each weight with a gradient is optimized", left_out, is_judged, NO_BACKWARD)
        order = order_findings(log, {id(tensor): name for name, tensor in scene.tensors().items()}, "updates")
        yield Watched("updates", "the order of the loop's calls", order, is_judged and len(log.steps) > 1, TOO_FEW)

    def _unreached(self, setup: Setup) -> Iterator[Finding]:
        log = self.scene.steps
        if log.backwards:
            yield from self._cut_off(setup)
            yield from self._frozen_head(setup)
        elif not self._had_gradient:
            message = "The optimizer steps, but no backward pass has given it any gradient."
            fix = "Call loss.backward() before optimizer.step()."
            yield Finding("gradient", "error", "gradients", message, fix, confirmed=True, where=log.steps[0].places)

    def _left_out(self, setup: Setup) -> Iterator[Finding]:
        scene, log = self.scene, self.scene.steps
        held = {id(parameter) for optimizer in scene.optimizers() for parameter in parameters_of(optimizer)}
        reached = frozenset().union(*(event.reached for event in log.backwards))
        still = {
            name: tensor
            for name, tensor in setup.tensors.items()
            if id(tensor) in reached and self._checksums.get(id(tensor)) == checksum(tensor)
        }
        in_training = {
            id(parameter)
            for model in scene.models()
            if any(id(other) in held for other in model.parameters())
            for parameter in model.parameters()
        }

        def is_fixed_on_purpose(name: str, key: int) -> bool:
            is_given = setup.is_loaded(name) or any(write.action == "copy.deepcopy" for write in setup.history(name))
            resting = key in self._uses and not self._uses[key].training
            return (is_given and resting) if key in in_training else bool(in_training) and (is_given or resting)

        left_out = {n: t for n, t in still.items() if id(t) not in held and not is_fixed_on_purpose(n, id(t))}
        if left_out and scene.optimizers():
            yield not_optimized(left_out, scene.optimizers(), scene.build, "updates")
        stepped = {id(parameter) for step in log.steps for parameter in parameters_of(step.optimizer)}
        for optimizer in scene.optimizers():
            idle = {id(parameter) for parameter in parameters_of(optimizer)} - stepped
            names = tuple(name for name, tensor in still.items() if id(tensor) in idle)
            passes = [event for event in log.backwards if event.reached & idle]
            if names and len(passes) >= _FEWEST_PASSES:
                made_at = made.places if (made := scene.build.made(optimizer)) else ()
                yield Finding(
                    "not-optimized",
                    "error",
                    "updates",
                    f"This optimizer never steps, though {len(passes)} backward passes reach its parameters.",
                    fix="Call its step() after the backward pass.",
                    confirmed=True,
                    port=names,
                    where=(
                        *passes[0].places[:1],
                        *made_at[:1],
                        *(log.steps[0].places[:1] if log.steps else made_at[1:]),
                    ),
                )

    def _cut_off(self, setup: Setup) -> Iterator[Finding]:
        log = self.scene.steps
        stepped = {id(parameter) for step in log.steps for parameter in parameters_of(step.optimizer)}
        reached = frozenset().union(*(event.reached for event in log.backwards))
        learning = frozenset().union(*(step.with_gradient for step in log.steps))
        groups: dict[tuple[str, tuple[Place, ...]], list[str]] = defaultdict(list)
        for name, tensor in setup.tensors.items():
            key, use = id(tensor), self._uses.get(id(tensor))
            if key not in stepped or key in learning or not tensor.requires_grad or not use or not use.training:
                continue
            if 4 * len(use.passes) < len(log.backwards):
                continue  # only validation runs it
            cuts = [
                cut for cut in self._cuts.values() if key in cut.behind and 4 * len(cut.passes) >= len(log.backwards)
            ]
            if key in reached:
                cuts = [cut for cut in cuts if cut.name in _FLAT and learning]
            if cuts:
                cut = max(cuts, key=lambda cut: (cut.name != "no_grad", cut.in_model))
                groups[cut.name, cut.places].append(name)
            elif key in reached and self._is_stuck_at_zero(tensor):
                groups[_ZEROS, setup.history(name)[-1].places].append(name)
            elif key not in reached and not any(place.library for place in use.places[:1]):
                groups["", ()].append(name)  # a library's model may compute outputs that nobody asked for
        # A block under no_grad cuts off what comes before it too, and one line may be reached by many paths.
        merged: dict[tuple[str, tuple[Place, ...]], tuple[tuple[Place, ...], list[str]]] = {}
        for (how, places), names in groups.items():
            merged.setdefault((how, places[:1]), (places, []))[1].extend(names)
        for (how, _), (places, names) in merged.items():
            yield _no_gradient(how, places or self._uses[id(setup.tensors[names[0]])].places, names)

    def _is_stuck_at_zero(self, tensor: torch.Tensor) -> bool:
        steps = self.scene.steps.steps
        seen_enough = sum(bool(step.with_gradient) for step in steps) >= _FEWEST_PASSES
        return (
            seen_enough
            and tensor.ndim > 1
            and self.scene.build.origin(tensor) == Provenance.CONSTANT
            and not tensor.any()
        )

    def _frozen_head(self, setup: Setup) -> Iterator[Finding]:
        """Random weights that nothing follows can do no good frozen."""
        trained = [model for model in self.scene.models() if any(p.grad is not None for p in model.parameters())]
        own = {id(parameter) for model in trained for parameter in model.parameters()}
        names = tuple(
            name
            for name, tensor in setup.tensors.items()
            if isinstance(tensor, nn.Parameter)
            and id(tensor) in own
            and setup.is_frozen(name)
            and tensor.ndim > 1
            and self.scene.build.origin(tensor) == Provenance.RANDOM
            and not setup.feeds.get(layer_of(name))
            and id(tensor) in self._uses
            and self._uses[id(tensor)].training
            and not any(write.action == "copy.deepcopy" for write in setup.history(name))
            and not any(id(tensor) in event.reached for event in self.scene.steps.backwards)
        )
        if names:
            yield Finding(
                "trainable",
                "error",
                "gradients",
                "An output layer is frozen at its random initial values.",
                fix="Freeze only the pretrained part, or call requires_grad_(True) on the new layer.",
                confirmed=True,
                port=names,
                where=(*self._frozen_at.get(id(setup.tensors[names[0]]), ())[:2], *setup.history(names[0])[0].places),
            )


def _no_gradient(how: str, places: tuple[Place, ...], names: list[str]) -> Finding:
    subject = f"No gradient reaches {counted(len(names), 'parameter')} that the optimizer holds"
    if how in _FLAT:
        message = f"{subject}: the gradient of {how} is zero everywhere."
        fix = f"Pass the gradient straight through: x + (x.{how}() - x).detach()."
    elif how == _ZEROS:
        message = f"{subject}: they start at zero, and so does what their gradient is multiplied by."
        fix = "Give these weights random initial values."
    elif how:
        message = f"{subject}: `{how}` cuts the graph on the way to the loss."
        fix = "Compute with the tensor itself. If it should stay fixed, freeze it and leave it out of the optimizer."
    else:
        message = f"{subject}: the result is computed, but the loss doesn't depend on it."
        fix = "Add its term to the loss, or remove the layer."
    return Finding("gradient", "error", "gradients", message, fix, confirmed=True, port=tuple(names), where=places)
