"""An L2 term that a PyTorch side adds inside its step(). Dry steps replace every gradient, and so can't see it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook

from portproof.checks.updates.dry_steps import DrySteps, first_hook
from portproof.checks.updates.optimizers import as_array, rewound
from portproof.errors import UserError
from portproof.observe.events.tensors import tensors_in
from portproof.observe.record.program import Program
from portproof_shared.training_probes import Arrays, close, sampled


def decays_in_step(steps: DrySteps) -> dict[str, float]:
    """By weight, the multiple of it that step() adds to its gradient through the loss, beyond what losses() does."""
    program = steps.program
    if not steps.own_step:
        return {}
    weights = {name: _sample(program.tensor(name)) for name in steps.weights}
    try:
        has_losses = program.functions.has("losses")
        in_losses = _direct_gradients(program, weights, lambda: _backward(program, steps)) if has_losses else {}
        in_step = _direct_gradients(program, weights, lambda: program.step(steps.batch))
    except UserError:  # it may insist on gradients that are not zero
        return {}
    found = {}
    for name, gradient in in_step.items():
        weight, known = weights[name], in_losses.get(name, 0 * gradient)
        added = gradient / steps.weights[name]["pace"] - known
        decay = float(added @ weight / max(weight @ weight, 1e-300))
        if decay > 0 and close(added, decay * weight, 1e-2) and not close(known + added, known, 1e-3):
            found[name] = float(f"{decay:.4g}")
    return found


def _sample(tensor: torch.Tensor) -> np.ndarray:
    return sampled(as_array(tensor))


def _backward(program: Program, steps: DrySteps) -> None:
    total = program.losses(steps.batch)["total"]
    with program.functions.running(f"The backward pass of {program.functions.label}"):
        total.backward()


def _direct_gradients(program: Program, names: Iterable[str], call: Callable[[], object]) -> Arrays:
    """What reaches the weights when nothing flows back through the layers, whose share would drown a faint term."""
    found: Arrays = {}
    layers = set(program.model.modules())

    def block(module: torch.nn.Module, arguments: Any, result: Any) -> None:
        for tensor in tensors_in(result) if module in layers else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda gradient: None if gradient is None else torch.zeros_like(gradient))

    def note(name: str, gradient: torch.Tensor) -> torch.Tensor:
        found[name] = found.get(name, 0) + _sample(gradient)
        return gradient

    with rewound(program), register_module_forward_hook(block), contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(first_hook(program.tensor(name), functools.partial(note, name)))
        call()
    return found
