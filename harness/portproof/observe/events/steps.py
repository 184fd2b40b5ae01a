"""Watching a training loop: backward passes, optimizer steps, clipping and scheduler steps, in order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from portproof.ir.place import Place
from portproof.observe.events.patching import wrapped
from portproof.observe.events.tensors import tensors_in, unwatched
from portproof.observe.record.places import user_places

Places = tuple[Place, ...]


@dataclass(eq=False)
class BackwardPass:
    """One backward pass. Parameters are known by `id`, here and below."""

    places: Places
    steps_before: int
    loss: float | None  # None unless it started from one scalar
    reached: frozenset[int] = frozenset()
    used: bool = False  # some step took its gradient
    cleared_at: Places = ()  # the zero_grad that came before any step could


@dataclass(frozen=True)
class Step:
    """One optimizer step, as it began."""

    optimizer: Optimizer
    places: Places
    rates: tuple[float, ...]
    with_gradient: frozenset[int]  # not None, and not all zero
    carried: dict[int, BackwardPass]  # parameters whose gradient holds some of this pass, from before an earlier step
    wiped: dict[int, BackwardPass]  # parameters whose gradient from this pass was cleared before the step
    finite: bool


@dataclass(frozen=True)
class Clip:
    places: Places
    in_time: bool  # there was a gradient that no step had yet taken


@dataclass(frozen=True)
class SchedulerStep:
    scheduler: Any
    places: Places
    steps_before: int  # of its own optimizer
    backwards_before: int


class Listener:
    """Hears of the loop's events as they happen."""

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        """Gradients are about to flow from `roots`."""

    def before_step(self, step: Step) -> None:
        """The optimizer has not yet moved anything."""

    def after_step(self, step: Step) -> None:
        """Raising here ends the loop."""


@dataclass
class _Gradient:
    """What one parameter's `.grad` holds."""

    passes: list[BackwardPass] = field(default_factory=list)
    taken: BackwardPass | None = None  # a pass in it that a step has already taken
    wiped: BackwardPass | None = None


class StepLog:
    """What `watching_steps` saw."""

    def __init__(self, parameters: Callable[[], Iterable[torch.Tensor]], listener: Listener) -> None:
        self.backwards: list[BackwardPass] = []
        self.steps: list[Step] = []
        self.clips: list[Clip] = []
        self.scheduler_steps: list[SchedulerStep] = []
        self.schedulers: dict[Any, Places] = {}  # those made under the watch
        self._parameters = parameters
        self._listener = listener
        self._gradients: dict[int, _Gradient] = {}
        self._in_backward = False
        self._in_scheduler = False
        self._stepping: list[Optimizer] = []  # a wrapper's step calls that of the optimizer inside it

    def steps_of(self, optimizer: Optimizer) -> list[Step]:
        return [step for step in self.steps if step.optimizer is optimizer]

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._in_backward:  # a checkpointed block
            backward(*args, **kwargs)
            return
        roots = list(tensors_in(args[0] if args else kwargs["tensors"]))
        with unwatched():
            parameters = list(self._parameters())
            loss = float(roots[0]) if len(roots) == 1 and roots[0].numel() == 1 else None
            before = [(p.grad, p.grad is not None and p.grad._version) for p in parameters]
            for parameter in parameters:
                self._holding(parameter)
            self._listener.before_backward(roots)
        event = BackwardPass(user_places(), len(self.steps), loss, used=bool(self._stepping))
        self._in_backward = True
        try:
            backward(*args, **kwargs)
        finally:
            self._in_backward = False
        with unwatched():
            event.reached = frozenset(
                id(p)
                for p, (old, version) in zip(parameters, before, strict=True)
                if p.grad is not None and (p.grad is not old or p.grad._version != version)
            )
            for parameter in parameters:
                if id(parameter) in event.reached and _has_gradient(parameter):
                    gradient = self._gradients[id(parameter)]
                    gradient.passes.append(event)
                    gradient.wiped = None
        self.backwards.append(event)

    def _holding(self, parameter: torch.Tensor) -> _Gradient:
        """Clearing is noticed by its effect, so every spelling of it counts."""
        gradient = self._gradients.setdefault(id(parameter), _Gradient())
        if (gradient.passes or gradient.taken) and not _has_gradient(parameter):
            gradient.wiped = gradient.passes[-1] if gradient.passes else gradient.wiped
            gradient.passes, gradient.taken = [], None
        return gradient

    def _zero_grad(self, zero_grad: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
        if self.backwards and not self.backwards[-1].used and not self.backwards[-1].cleared_at:
            self.backwards[-1].cleared_at = user_places()
        zero_grad(owner, *args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:
            return
        # A closure clears and computes the gradients itself, inside the step.
        has_closure = any(callable(argument) for argument in (*args[1:], *kwargs.values()))
        with unwatched():
            parameters = [] if has_closure else parameters_of(optimizer)
            gradients = {id(p): self._holding(p) for p in parameters}
            step = Step(
                optimizer,
                user_places(),
                tuple(float(group.get("lr") or 0.0) for group in optimizer.param_groups),
                frozenset(id(p) for p in parameters if _has_gradient(p)),
                {key: old for key, gradient in gradients.items() if (old := _carried(gradient))},
                {key: gradient.wiped for key, gradient in gradients.items() if gradient.wiped},
                all(bool(_elements(p.grad).isfinite().all()) for p in parameters if p.grad is not None),
            )
            self.steps.append(step)
            self._listener.before_step(step)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        if self._stepping:
            return
        with unwatched():
            for parameter in parameters_of(optimizer):
                gradient = self._gradients.setdefault(id(parameter), _Gradient())
                for event in gradient.passes:
                    event.used = True
                # Two optimizers may share a parameter, and take the same gradient one after the other.
                gradient.taken = gradient.passes[-1] if gradient.passes else gradient.taken
                gradient.passes, gradient.wiped = [], None
            self._listener.after_step(self.steps[-1])

    def _clip(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
        if limit != float("inf"):  # the idiom for measuring the norm
            with unwatched():
                in_time = any(self._holding(parameter).passes for parameter in self._parameters())
            self.clips.append(Clip(user_places(), in_time))
        return clip(*args, **kwargs)

    def _make_scheduler(self, make: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        nested, self._in_scheduler = self._in_scheduler, True
        try:
            make(scheduler, *args, **kwargs)
        finally:
            self._in_scheduler = nested
        self.schedulers[scheduler] = user_places()

    def _step_scheduler(self, step: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_scheduler:  # a constructor takes a step, and a chain steps its members
            return step(scheduler, *args, **kwargs)
        taken = len(self.steps_of(scheduler.optimizer))
        self.scheduler_steps.append(SchedulerStep(scheduler, user_places(), taken, len(self.backwards)))
        self._in_scheduler = True
        try:
            return step(scheduler, *args, **kwargs)
        finally:
            self._in_scheduler = False


@contextlib.contextmanager
def watching_steps(
    parameters: Callable[[], Iterable[torch.Tensor]], listener: Listener | None = None
) -> Iterator[StepLog]:
    """Log the training that runs inside the block. `parameters` is asked anew at each event."""
    log = StepLog(parameters, listener or Listener())
    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapped(torch.autograd, "backward", log._backward))
        stack.enter_context(register_optimizer_step_pre_hook(log._before_step))
        stack.enter_context(register_optimizer_step_post_hook(log._after_step))
        for owner in (Optimizer, torch.nn.Module):
            stack.enter_context(wrapped(owner, "zero_grad", log._zero_grad))
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            stack.enter_context(wrapped(torch.nn.utils, name, log._clip))
        for kind in {ReduceLROnPlateau, *_family(LRScheduler)}:
            for name, wrapper in (("__init__", log._make_scheduler), ("step", log._step_scheduler)):
                if name in vars(kind):
                    stack.enter_context(wrapped(kind, name, wrapper))
        yield log


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _carried(gradient: _Gradient) -> BackwardPass | None:
    """The pass, if any, that should have been cleared before the gradient's latest."""
    if not gradient.passes:
        return None
    if gradient.taken:
        return gradient.taken
    # Accumulation repeats one line. A generator's loss that leaks into the critic's step is another line,
    # and the generator has taken its own step in between.
    first, last = gradient.passes[0], gradient.passes[-1]
    lines = {event.places for event in gradient.passes if event.steps_before == last.steps_before}
    return first if first.used and first.places not in lines and first.reached != last.reached else None


def _elements(gradient: torch.Tensor) -> torch.Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def _has_gradient(parameter: torch.Tensor) -> bool:
    return parameter.grad is not None and bool(_elements(parameter.grad).any())


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)
