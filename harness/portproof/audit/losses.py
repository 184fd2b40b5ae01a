"""Losses that are given the wrong thing: probabilities for logits, or shapes that broadcast."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.autograd.graph import Node

from portproof.audit.scene import Observer, Scene, TorchCall, Watched, made_at
from portproof.ir.place import Place
from portproof.report.finding import Finding

ELEMENTWISE_LOSSES = frozenset(
    {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss", "soft_margin_loss"}
)
CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss"})
BINARY_LOSSES = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits"})
LOSSES = ELEMENTWISE_LOSSES | CLASS_LOSSES | BINARY_LOSSES
DIFFERENCES = frozenset({"sub", "rsub", "isub", "subtract"})
PRODUCTS = frozenset({"mul", "rmul", "imul", "multiply"})
_VIEWS = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute", "TBackward"),
    *("Slice", "Select", "Index", "Clone", "ToCopy", "Alias"),
)


class Losses(Observer):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._found: dict[tuple[str, tuple[Place, ...]], Finding] = {}
        self._pending: Finding | None = None  # about the call now running, which may raise
        self._seen = False

    def before_call(self, call: TorchCall) -> None:
        if not any(tensor.requires_grad for tensor in call.inputs):
            return
        self._pending = None
        self._seen |= call.name in LOSSES or call.name == "log_softmax"
        if call.name in LOSSES:
            prediction, target = call.argument(0, "input"), call.argument(1, "target")
            if call.name in ELEMENTWISE_LOSSES:
                self._pending = _broadcast(call, prediction, target)
            self._pending = self._pending or _wrong_scale(call, prediction)
        elif call.name == "log_softmax":
            self._pending = _wrong_scale(call, call.inputs[0])
        elif call.name in DIFFERENCES | PRODUCTS and self.scene.forward is None and len(call.inputs) == 2:
            first, second = call.inputs
            self._seen |= first.requires_grad != second.requires_grad
            # A table of all pairs is made on purpose from a column and a row of the same rank.
            if first.requires_grad != second.requires_grad and first.ndim != second.ndim:
                self._pending = _broadcast(call, first, second) if first.numel() == second.numel() else None

    def after_call(self, call: TorchCall) -> None:
        if self._pending and call.outputs:
            self.pin(call.outputs, self._pending)
            self._pending = None

    def before_backward(self, roots: list[torch.Tensor], nodes: list[Node]) -> None:
        for finding in self.pinned(nodes):
            self._found.setdefault((finding.cause, finding.where[:1]), finding)

    def watches(self, crash: BaseException | None) -> Iterator[Watched]:
        found = [*self._found.values(), *([self._pending] if crash is not None and self._pending else [])]
        otherwise = "The loss is made with none of PyTorch's loss functions, nor with a difference from a target."
        yield Watched("losses", "what the loss functions are given", found, self._seen, otherwise)


def _broadcast(call: TorchCall, prediction: torch.Tensor, target: torch.Tensor) -> Finding | None:
    pairs = list(zip(prediction.shape[::-1], target.shape[::-1], strict=False))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    shape = torch.broadcast_tensors(prediction.detach(), target.detach())[0].shape
    if shape.numel() <= max(prediction.numel(), target.numel()):
        return None
    source = made_at(prediction.grad_fn or target.grad_fn)
    return Finding(
        "loss-broadcast",
        "error",
        "losses",
        f"Shapes {tuple(prediction.shape)} and {tuple(target.shape)} broadcast to {tuple(shape)} in {call.name}, "
        "so every prediction is held to every sample's target.",
        fix="Give both the same shape, for example with prediction.view_as(target) or squeeze(-1).",
        confirmed=True,
        where=(*call.places[:1], *source[:1], *call.places[1:]),
    )


def _wrong_scale(call: TorchCall, prediction: torch.Tensor) -> Finding | None:
    """Judged by the values where they can tell, so a softmax written by hand counts too."""
    values = prediction.detach().float()
    if not values.ndim or not values.numel():
        return None
    node = _producer(prediction.grad_fn)
    made_by = node.name() if node else ""
    axis = min(1, values.ndim - 1) if call.name in CLASS_LOSSES else -1
    if call.name == "log_softmax" and isinstance(call.argument(1, "dim"), int):
        axis = call.argument(1, "dim")
    low, high = float(values.min()), float(values.max())
    probabilities = values.shape[axis] > 1 and low >= 0 and _all_near(values.sum(axis), 1, prediction.dtype)
    squashed = "softmax" if probabilities or made_by.startswith("Softmax") else ""
    squashed = squashed or ("sigmoid" if made_by.startswith("Sigmoid") else "")

    cause = "loss-logits"
    if call.name in ("cross_entropy", "log_softmax", "binary_cross_entropy_with_logits") and squashed:
        message = f"{call.name} expects logits, but is given the output of a {squashed}, which it squashes again."
        fix = f"Remove the {squashed} before the loss; apply it only where probabilities are needed."
    elif call.name in ("nll_loss", "kl_div") and high > 1e-3:
        given = f"the output of a {squashed}" if squashed else "values above zero, such as logits"
        message = f"{call.name} expects log-probabilities, but is given {given}."
        fix = "Give it F.log_softmax(logits, dim=...); or, for class labels, use F.cross_entropy on the logits."
    elif call.name == "binary_cross_entropy" and (low < 0 or high > 1):
        message = "binary_cross_entropy expects probabilities, but is given values outside 0 to 1."
        fix = "Use F.binary_cross_entropy_with_logits."
    elif call.name in CLASS_LOSSES and _normalised_over_batch(values, prediction.dtype):
        cause = "axis"
        message = f"The input of {call.name} is normalised over the batch, not over the classes."
        fix = "Pass dim=1 to the softmax."
    else:
        return None
    where = (*made_at(node)[:1], *call.places[:1], *call.layer, *made_at(node)[1:], *call.places[1:])
    return Finding(cause, "error", "losses", message, fix, confirmed=True, where=where)


def _normalised_over_batch(values: torch.Tensor, dtype: torch.dtype) -> bool:
    if values.ndim != 2 or min(values.shape) < 2:
        return False
    return _all_near(values.logsumexp(0), 0, dtype) and not _all_near(values.logsumexp(1), 0, dtype)


def _all_near(values: torch.Tensor, target: float, dtype: torch.dtype) -> bool:
    return bool(((values - target).abs() < max(1e-4, 2 * torch.finfo(dtype).eps)).all())


def _producer(node: Node | None) -> Node | None:
    """The last operation that did more than rearrange elements."""
    while node is not None and node.name().startswith(_VIEWS):
        node = node.next_functions[0][0]
    return node
