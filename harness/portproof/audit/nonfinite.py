"""The first NaN or infinity that reaches a loss or a gradient, traced to the operation that made it."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.autograd.graph import Node

from portproof.audit.scene import NO_BACKWARD, Observer, Scene, Watched, made_at
from portproof.observe.events.non_finite import NonFiniteMode, NonFiniteSource
from portproof.observe.events.steps import Step, parameters_of
from portproof.report.finding import Finding

# By a part of the operation's name.
_FIXES = {
    "softmax": "Leave at least one position of each row unmasked.",
    "log": "Keep its argument above zero: add a small constant, clamp it, or use log_softmax or logsigmoid.",
    "sqrt": "Keep its argument above zero: sqrt(x + 1e-12).",
    "div": "Keep the divisor away from zero: add a small constant to it, or clamp it.",
    "exp": "Subtract the largest value first, or use softmax or logsumexp.",
    "": "Guard this operation's inputs; if they grow from step to step, lower the rate or clip the gradients.",
}


class NonFinite(Observer):
    """`mode` must be entered while the script runs."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.mode = NonFiniteMode()
        self._found: Finding | None = None

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        for root in (root for root in roots if not self._found and not root.isfinite().all()):
            unknown = NonFiniteSource("something", False, made_at(root.grad_fn), True, False)
            self._found = _finding(self.mode.source([root]) or unknown, len(self.scene.steps.steps) + 1, "the loss")

    def before_step(self, step: Step) -> None:
        # A gradient scaler overflows on purpose, and then skips the step or tells a fused optimizer to.
        if not self._found and not step.finite and getattr(step.optimizer, "found_inf", None) is None:
            source = self._of_gradients(parameters_of(step.optimizer))
            unknown = NonFiniteSource("something", True, step.places, True, False)
            self._found = _finding(source or unknown, len(self.scene.steps.steps), "the weights")

    def _of_gradients(self, parameters: list[torch.Tensor]) -> NonFiniteSource | None:
        return self.mode.source(each.grad for each in parameters if each.grad is not None)

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        found, log = self._found, self.scene.steps
        if not found and not log.steps and (source := self._of_gradients(self.scene.parameters())):
            found = _finding(source, 1, "every gradient, so that no step is taken")
        # The script's own guard, or an operation that refuses NaN, may stop it before any backward pass.
        if not found and crash is not None and (accidents := self.mode.accidents()):
            found = _finding(accidents[0], len(log.steps) + 1, "the line where the script stops")
        subject = "losses and gradients are finite"
        yield Watched("forward", subject, [found] if found else [], bool(log.backwards), NO_BACKWARD)


def _finding(source: NonFiniteSource, step: int, reaches: str) -> Finding:
    value = "NaN" if source.is_nan else "an infinity"
    what, fix = f"The data holds {value}", "Find the values that are not finite in the data, and drop or fill them."
    if source.operation:
        what = f"{'The gradient of ' * source.backward}{source.operation} gives {value}"
        fix = next(fix for part, fix in _FIXES.items() if part in source.operation)
    message = f"{what}. It happens in step {step}, and reaches {reaches}."
    return Finding("non-finite", "error", "forward", message, fix, confirmed=True, where=source.places)
