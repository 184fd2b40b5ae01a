"""Getting in the way of a PyTorch step: at its gradients, at its updates and at its random numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from portproof.observe.record.dispatch import QuickDispatchMode, named_arguments
from portproof.observe.record.draws import plain_form
from portproof_shared.training_probes import fixed_sample


@contextlib.contextmanager
def first_hook(parameter: torch.Tensor, hook: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """The user's own hooks, which may clip, come after it."""
    with parameter.register_hook(hook) as handle:
        hooks: Any = parameter._backward_hooks
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)
        yield


@contextlib.contextmanager
def around_updates(before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]) -> Iterator[None]:
    """Call these as close to each update as can be: inside the user's own hooks, once the gradients exist.

    Any optimizer counts, wherever it is made.
    """
    depth = 0  # a step may call its parent's, or that of an optimizer inside it
    met: set[Optimizer] = set()

    def meet(optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer not in met:
            met.add(optimizer)
            stack.enter_context(optimizer.register_step_pre_hook(enter))
            handle = stack.enter_context(optimizer.register_step_post_hook(leave))
            optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)

    def enter(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal depth
        depth += 1
        if depth > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        with torch.enable_grad():
            loss = closure() if callable(closure) else None
        with torch.no_grad():
            before(optimizer)
        return (args[:1], {"closure": lambda: loss}) if callable(closure) else None

    def leave(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        nonlocal depth
        depth -= 1
        if not depth:
            with torch.no_grad():
                after(optimizer)

    with contextlib.ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(meet))
        yield


class FixedRandomness(QuickDispatchMode):
    """Random operations give `fixed_sample`, and a permutation reverses, as they do in the reference."""

    def __init__(self) -> None:
        super().__init__()
        self.was_used = False
        self.free: set[str] = set()  # the operations that stayed random

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        arguments = named_arguments(func, args, kwargs)
        form, name = plain_form(func, arguments), func.overloadpacket.__name__.rstrip("_")
        if form is None:
            return result
        self.was_used = True
        if not isinstance(result, torch.Tensor):
            self.free.add(name)
            return result
        rows = (
            torch.arange(len(result) if result.ndim else 1.0).float().reshape([-1, *[1] * result.ndim][: result.ndim])
        )
        if name == "randperm":
            return result.copy_(rows.flip(0))
        if name.startswith("randint"):
            low = arguments.get("low", 0)
            return result.copy_((low + fixed_sample("share", rows) * (arguments["high"] - low)).floor())
        # The reference's categories and gammas are not fixed.
        if form[0] in ("uniform", "normal") and name not in ("multinomial", "_standard_gamma", "_sample_dirichlet"):
            return result.copy_(form[1](fixed_sample(form[0], rows).expand(result.shape)))
        self.free.add(name)
        return result
