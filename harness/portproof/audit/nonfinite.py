"""The first NaN or infinity that reaches a loss or a gradient, traced to the operation that made it."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import Node

from portproof.audit.scene import NO_BACKWARD, Call, Observer, Scene, Watch, made_at, notes
from portproof.ir.place import Place
from portproof.observe.events.steps import Step
from portproof.observe.events.tensors import storage_of
from portproof.report.finding import Finding

_FIXES = {
    "log": "Keep its argument above zero: add a small constant, clamp it, or use log_softmax or logsigmoid.",
    "sqrt": "Keep its argument above zero: sqrt(x + 1e-12).",
    "div": "Keep the divisor away from zero: add a small constant to it, or clamp it.",
    "exp": "Subtract the largest value first, or use softmax or logsumexp.",
    "softmax": "Leave at least one position of each row unmasked.",
}
_FAMILIES = {"log2": "log", "log10": "log", "log1p": "log", "rsqrt": "sqrt", "truediv": "div", "rdiv": "div"}
_OTHERWISE = "Guard this operation's inputs; if they grow from step to step, lower the rate or clip the gradients."


@dataclass(frozen=True)
class Birth:
    name: str
    what: str
    places: tuple[Place, ...]
    step: int
    on_purpose: bool = False  # an infinity that the script wrote out, as masks do


class NonFinite(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._births: weakref.WeakKeyDictionary[torch.UntypedStorage, Birth] = weakref.WeakKeyDictionary()
        self._in_backward: Birth | None = None
        self._found: tuple[Birth, str] | None = None

    def after_call(self, call: Call) -> None:
        if self._found or "empty" in call.name or call.name.startswith("new"):
            return
        for output in call.outputs:
            storage = storage_of(output)
            if storage is None:
                continue
            if not _is_finite(output):
                self._births[storage] = self._birth(call, output)
            elif storage in self._births and output.numel() * output.element_size() == storage.nbytes():
                del self._births[storage]

    def _birth(self, call: Call, output: torch.Tensor) -> Birth:
        tainted = [tensor for tensor in call.inputs if not _is_finite(tensor)]
        inherited = [birth for tensor in tainted if (birth := self._known(tensor))]
        has_nan = bool(output.isnan().any())
        if accident := next((birth for birth in inherited if not birth.on_purpose), None):
            return accident
        if inherited and not has_nan:
            return inherited[0]
        step = len(self.scene.steps.steps) + 1
        if inherited:
            what = f"{call.name} turns an infinity into NaN"
            return Birth(call.name, what, (*call.places[:1], *inherited[0].places[:1], *call.places[1:]), step)
        if any(tensor is not output for tensor in tainted) or not call.inputs:
            what = f"The data given to {call.name} holds {'NaN' if has_nan else 'an infinity'}"
            return Birth("", what, call.places, step, on_purpose=not has_nan)
        written = any(isinstance(value, float) and math.isinf(value) for value in (*call.args, *call.kwargs.values()))
        what = f"{call.name} makes {'NaN' if has_nan else 'an infinity'} out of finite inputs"
        return Birth(call.name, what, call.places, step, written and not has_nan)

    def _known(self, tensor: torch.Tensor) -> Birth | None:
        storage = storage_of(tensor)
        return None if storage is None else self._births.get(storage)

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        if self._found:
            return
        for root in roots:
            if not _is_finite(root):
                step = len(self.scene.steps.steps) + 1
                unknown = Birth("", "Something makes a value that is not finite", made_at(root.grad_fn), step)
                self._found = (self._known(root) or unknown, "the loss")
                return
        self._in_backward = None
        for node in nodes:
            if node.next_functions:
                # The hook must not hold its own node, or the graph would never be freed.
                name, places = notes(node).get("name", node.name()), _nearest_places(node)
                node.register_hook(functools.partial(self._after_node, name, places))

    def _after_node(self, name: str, places: tuple[Place, ...], made: Any, given: Any) -> None:
        with torch._C.DisableTorchFunction():
            if self._in_backward is None and not all(map(_is_finite, made)):
                what = f"The gradient of {name} is not finite, though its result is"
                self._in_backward = Birth(name, what, places, len(self.scene.steps.steps) + 1)

    def before_step(self, step: Step) -> None:
        # A gradient scaler overflows on purpose, and then skips the step or tells a fused optimizer to.
        if not self._found and not step.finite and getattr(step.optimizer, "found_inf", None) is None:
            unknown = Birth("", "A gradient is not finite", step.places, len(self.scene.steps.steps))
            self._found = (self._in_backward or unknown, "the weights")

    def watches(self, crash: BaseException | None) -> Iterator[Watch]:
        seen = bool(self.scene.steps.backwards)
        yield Watch("forward", "losses and gradients are finite", self._findings(crash), seen, NO_BACKWARD)

    def _findings(self, crash: BaseException | None) -> Iterator[Finding]:
        found = self._found
        if not found and self._in_backward and not self.scene.steps.steps:
            found = (self._in_backward, "every gradient, so that no step is taken")
        if not found and crash is not None:
            # The script's own guard, or an operation that refuses NaN, stopped it before any backward pass.
            accidents = [birth for birth in self._births.values() if not birth.on_purpose and birth.name]
            found = (accidents[0], "the line where the script stops") if accidents else None
        if found:
            birth, reaches = found
            yield Finding(
                "non-finite",
                "error",
                "forward",
                f"{birth.what}. It happens in step {birth.step}, and reaches {reaches}.",
                fix=_FIXES.get(_FAMILIES.get(birth.name, birth.name), _OTHERWISE)
                if birth.name
                else "Find the values that are not finite in the data, and drop or fill them.",
                confirmed=True,
                where=birth.places,
            )


def _is_finite(tensor: torch.Tensor | None) -> bool:
    if tensor is None or not tensor.is_floating_point() or tensor.layout != torch.strided:
        return True
    cells = tensor.detach()
    return math.isfinite(cells.sum()) or bool(cells.isfinite().all())  # the sum alone may overflow


def _nearest_places(node: Node) -> tuple[Place, ...]:
    """One call may make several nodes, and only its last is marked; then an input's line is the nearest."""
    return made_at(node) or next((made_at(before) for before, _ in node.next_functions if made_at(before)), ())
