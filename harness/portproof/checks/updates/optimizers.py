"""A PyTorch side's optimizers: finding them, copying them, putting them back, and getting in their way."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer, SparseAdam

from portproof.checks.updates.fitting import Response
from portproof.observe.record.program import Program, each_of
from portproof_shared.training_probes import respond, stand_in


def optimizers_of(program: Program) -> list[Optimizer]:
    """Those that build() returned, or else those held by what it returned."""
    found = []
    for holder in (*each_of(program.optimizer), program.model):
        held = [holder] if isinstance(holder, Optimizer) else getattr(holder, "__dict__", {}).values()
        found += [item for item in held if isinstance(item, Optimizer)]
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def rewound(program: Program) -> Iterator[None]:
    """Afterwards the optimizers, schedulers, buffers and gradients are as they were. Parameters are the caller's."""
    optimizers = optimizers_of(program)
    states = [{key: copy.deepcopy(state) for key, state in optimizer.state.items()} for optimizer in optimizers]
    groups = [[_copied(group) for group in optimizer.param_groups] for optimizer in optimizers]
    holders = [item for item in each_of(program.optimizer) if item not in optimizers] + each_of(program.scheduler)
    for holder in holders:
        holders += getattr(holder, "_schedulers", ())
    attributes = [(vars(holder), _copied(vars(holder))) for holder in holders if hasattr(holder, "__dict__")]
    try:
        with program.untouched():
            yield
    finally:
        for optimizer, state, saved in zip(optimizers, states, groups, strict=True):
            optimizer.state.clear()
            optimizer.state.update(state)
            optimizer.param_groups[:] = saved
        for live, kept in attributes:
            live.clear()
            live.update(kept)
        for parameter in program.model.parameters():
            parameter.grad = None


def _copied(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy.copy(item) if type(item) is list else _plain(item) for key, item in table.items()}


def _plain(item: Any) -> Any:
    return item.clone() if type(item) is torch.Tensor else item


def with_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """The same optimizer, with no state or hooks, for other groups. Its constructor may take anything."""
    other = object.__new__(type(optimizer))
    for name, item in vars(optimizer).items():
        if isinstance(item, Optimizer):
            vars(other)[name] = with_groups(item, groups)
        elif name != "step":
            vars(other)[name] = OrderedDict() if name.endswith("_hooks") else item
    vars(other).update(param_groups=groups, state=defaultdict(dict))
    return other


class StandIn:
    """One parameter group of a real optimizer, at work on the stand-in."""

    def __init__(self, optimizer: Optimizer, group: Mapping[str, Any]) -> None:
        self._optimizer = optimizer
        self._group = {key: item for key, item in _copied(group).items() if key != "param_names"}
        first = group["params"][0]
        # State that is there before any step says where the accumulators start.
        self._state = {
            key: float(item.flatten()[0]) if key != "step" and getattr(item, "shape", None) == first.shape else [item]
            for key, item in copy.deepcopy(optimizer.state.get(first, {})).items()
        }

    def response(self, rates: Sequence[float], around: Mapping[str, float]) -> Response:
        numbers = (int, float, tuple, list)
        settings = {key: item for key, item in self._group.items() if key != "params" and isinstance(item, numbers)}
        for key in ("sum", "square_avg"):
            if key in self._state:
                settings["initial_accumulator_value"] = self._state[key]
        try:
            moves = self._moves(torch.float64, rates, around)
        except RuntimeError:  # an optimizer of the user's own may insist on float32
            moves = self._moves(torch.float32, rates, around).astype(np.float32)
        return Response(type(self._optimizer).__name__, settings, around, rates, moves)

    def _moves(self, dtype: torch.dtype, rates: Sequence[float], around: Mapping[str, float]) -> np.ndarray:
        parameter = torch.nn.Parameter(torch.zeros(stand_in()[0].shape, dtype=dtype))
        group = {**self._group, "params": [parameter]}
        group.update({key: False for key in ("fused", "capturable") if key in group})
        optimizer = with_groups(self._optimizer, [group])
        for key, item in self._state.items():
            start = copy.deepcopy(item[0]) if isinstance(item, list) else torch.full_like(parameter, item).detach()
            optimizer.state[parameter][key] = start

        def update(weights: np.ndarray, gradient: np.ndarray, rate: float) -> np.ndarray:
            parameter.data = torch.tensor(weights, dtype=dtype)
            given = torch.tensor(gradient, dtype=dtype)
            parameter.grad = given.to_sparse(1) if isinstance(optimizer, SparseAdam) else given
            group["lr"] = rate
            optimizer.step()
            return parameter.detach().numpy()

        return respond(update, rates, dict(around))


@contextlib.contextmanager
def around_updates(
    optimizers: Sequence[Optimizer], before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]
) -> Iterator[None]:
    """Call these as close to each update as can be: inside the user's own hooks, once the gradients exist."""
    depth = 0  # a subclass's step may call its parent's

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
        for optimizer in optimizers:
            stack.enter_context(optimizer.register_step_pre_hook(enter))
            handle = stack.enter_context(optimizer.register_step_post_hook(leave))
            optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
        yield


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A copy in float32, or in float64 if it has that."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to_dense().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()
