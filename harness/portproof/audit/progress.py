"""A loss that does not fall, and an optimizer that forgets."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch.autograd.graph import Node

from portproof.audit.losses import BINARY_LOSSES, CLASS_LOSSES
from portproof.audit.scene import TOO_FEW, Observer, Scene, TorchCall, Watched
from portproof.ir.place import Place
from portproof.observe.events.lines import argument_lines
from portproof.observe.events.steps import Step, parameters_of
from portproof.report.finding import Finding

_FEWEST_STEPS = 10
_ELEMENTS = 256
# A step's move, as a share of the tensor's size, below which a million steps would be needed to learn anything.
_STILL = 5e-5


class Progress(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._starts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._guesses: dict[tuple[tuple[Place, ...], int], list[float]] = defaultdict(list)  # by line and classes

    def after_call(self, call: TorchCall) -> None:
        if call.name in CLASS_LOSSES | BINARY_LOSSES and call.kwargs.get("reduction", "mean") == "mean":
            prediction = call.inputs[0]
            classes = 2 if call.name in BINARY_LOSSES else prediction.shape[min(1, prediction.ndim - 1)]
            self.pin(call.outputs, (call.places, classes, float(call.outputs[0].detach().mean())))

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        for places, classes, value in self.pinned(nodes):
            self._guesses[places, classes].append(value)

    def before_step(self, step: Step) -> None:
        for parameter in parameters_of(step.optimizer):
            if id(parameter) not in self._starts and parameter.grad is not None and parameter.numel():
                self._starts[id(parameter)] = (parameter, _sample(parameter))

    def curves(self) -> dict[tuple[Place, ...], list[float]]:
        """Each line's losses, in order."""
        curves = defaultdict(list)
        for event in self.scene.steps.backwards:
            if event.loss is not None:
                curves[event.places].append(event.loss)
        return curves

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        yield Watched("updates", "the optimizer keeps its state", self._forgetful(), self._is_long_enough(), TOO_FEW)

    def falling_loss(self) -> Watched:
        if _is_warming_up(self.scene.steps.steps):
            return Watched("updates", "the loss falls", (), False, "The rate is still warming up. Raise --steps.")
        seen = self._is_long_enough() and any(len(losses) >= _FEWEST_STEPS for losses in self.curves().values())
        return Watched("updates", "the loss falls", self._stalled() if seen else (), seen, TOO_FEW)

    def _is_long_enough(self) -> bool:
        return len(self.scene.steps.steps) >= _FEWEST_STEPS

    def _forgetful(self) -> Iterator[Finding]:
        steps = self.scene.steps.steps
        if len({step.optimizer for step in steps}) < max(_FEWEST_STEPS, len(steps)) or not steps[0].optimizer.state:
            return
        made = self.scene.build.made(steps[-1].optimizer)
        if made and steps[-2].with_gradient & steps[-1].with_gradient:
            message = "A new optimizer is made for every step, so its momentum and averages never build up."
            fix = "Make the optimizer once, before the loop."
            yield Finding("optimizer", "error", "updates", message, fix, confirmed=True, where=made.places)

    def _stalled(self) -> Iterator[Finding]:
        log = self.scene.steps
        curves = [curve for curve in self.curves().items() if len(curve[1]) >= _FEWEST_STEPS]
        places, losses = curves[0]
        made = self.scene.build.made(log.steps[0].optimizer)
        optimizer = (*made.places[:1], *argument_lines(made.places[0])) if made and made.places else ()
        moves = [
            float((_sample(tensor) - start).norm() / start.norm().clamp(min=1e-2 * len(start) ** 0.5))
            for tensor, start in self._starts.values()
        ]
        if moves and max(moves) < _STILL * len(log.steps) and all(_trend(curve) > -4 for _, curve in curves):
            yield _no_progress(
                f"The loss does not fall in {len(log.steps)} steps, and no weight moves by more than "
                f"{max(moves):.0e} of its size. The rate is {max(log.steps[-1].rates):g}.",
                "Raise the learning rate.",
                (*optimizer, *places),
            )
        elif len({step.optimizer for step in log.steps}) > 1 and len(curves) > 1:
            return  # adversaries' losses are not meant to fall
        elif rising := [curve for curve in (losses, *self._guesses.values()) if _rises(curve)]:
            losses = rising[0]
            yield _no_progress(
                f"The loss rises from {losses[0]:.3g} to {losses[-1]:.3g} in {len(log.steps)} steps.",
                "Check the loss's sign, and try a lower learning rate.",
                (*places[:1], *optimizer),
            )
        else:
            yield from self._at_chance()

    def _at_chance(self) -> Iterator[Finding]:
        for (places, classes), losses in self._guesses.items():
            if len(losses) < _FEWEST_STEPS or classes < 2:
                continue
            late, chance = losses[len(losses) // 2 :], math.log(classes)
            level = statistics.fmean(late)
            still_falling = _trend(late) < -2.5 or (level < chance and _trend(losses) < -3 and _trend(late) < -1)
            if 0.98 * chance < level < 1.08 * chance and not still_falling:
                yield _no_progress(
                    f"The loss stays at {level:.3f}; a guess among {classes} gives ln {classes} = {chance:.3f}.",
                    "Check that inputs and labels are shuffled together and that the signal reaches the output. "
                    "If this model is just slow to start, audit more steps with --steps.",
                    places,
                )
                return


def _no_progress(message: str, fix: str, where: tuple[Place, ...]) -> Finding:
    return Finding("no-progress", "warning", "updates", message, fix, confirmed=True, where=where)


def _sample(parameter: torch.Tensor) -> torch.Tensor:
    elements = parameter.detach().reshape(-1)
    return elements[:: max(1, len(elements) // _ELEMENTS)].abs().double().clone()


def _trend(values: Sequence[float]) -> float:
    """The slope of a fitted line, in standard errors."""
    if not all(map(math.isfinite, values)) or len(set(values)) < 2:
        return 0.0
    fit = statistics.correlation(range(len(values)), values)
    return fit * math.sqrt((len(values) - 2) / max(1 - fit * fit, 1e-12))


def _rises(losses: list[float]) -> bool:
    return len(losses) >= _FEWEST_STEPS and _trend(losses) > 5 and _trend(losses[len(losses) // 2 :]) > 0


def _is_warming_up(steps: list[Step]) -> bool:
    own = [max(step.rates) for step in steps if step.optimizer is steps[0].optimizer]
    return bool(own) and own[-1] > own[0]
