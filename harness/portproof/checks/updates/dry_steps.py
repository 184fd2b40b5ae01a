"""Dry steps of a PyTorch side: its own step, or the default one, with made-up gradients and no real update."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast
from unittest import mock

import numpy as np
import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from portproof.checks.updates.clock import Clock, rates_of
from portproof.checks.updates.fitting import Response
from portproof.checks.updates.optimizers import StandIn, around_updates, as_array, optimizers_of, rewound
from portproof.checks.updates.rules import NOTHING_AROUND
from portproof.ir.place import Place
from portproof.observe.events.steps import StepLog, parameters_of, watching_steps
from portproof.observe.events.tensors import storage_of, tensors_in, unwatched
from portproof.observe.record.places import user_places
from portproof.observe.record.program import Batch, Program, each_of
from portproof_shared import training_probes as probes
from portproof_shared.training_probes import Arrays, Description

# A weight in no optimizer, or with no counterpart, gets a gradient too small to count in a joint norm.
NEGLIGIBLE = 1e-3
_RARE_TICKS = 4  # a scheduler stepped once in an "epoch" is waited for this many times as long as a hand-set rate


@dataclass(frozen=True, eq=False)
class ParameterGroup:
    """Parameters of one optimizer group that the step also treats alike."""

    weights: tuple[str, ...]
    clock: Clock
    index: int  # in the optimizer's param_groups
    stand_in: StandIn
    around: Mapping[str, float]

    def response(self, rates: list[float]) -> Response:
        return self.stand_in.response(rates, self.around)


class _Changes(Mapping[str, np.ndarray]):
    """Arrays by weight. Most are just what the step was handed, so only those that it changed take memory."""

    def __init__(self, handed: Arrays, factor: float) -> None:
        self._handed, self._factor = handed, factor
        self._changed: dict[str, np.ndarray | None] = {}

    def handed(self, name: str) -> np.ndarray:
        return self._handed[name] if self._factor == 1 else np.asarray(self._handed[name] * np.float32(self._factor))

    def note(self, name: str, tensor: torch.Tensor) -> None:
        array = as_array(tensor)
        self._changed[name] = None if np.array_equal(array, self.handed(name)) else array

    def __getitem__(self, name: str) -> np.ndarray:
        array = self._changed[name]
        return self.handed(name) if array is None else array

    def __contains__(self, name: object) -> bool:
        return name in self._changed

    def __iter__(self) -> Iterator[str]:
        return iter(self._changed)

    def __len__(self) -> int:
        return len(self._changed)


class DrySteps:
    """What was seen of one side's step. `patterns` has one array for each parameter that requires a gradient."""

    def __init__(self, program: Program, batch: Batch, patterns: Arrays) -> None:
        self.program = program
        self.patterns = patterns
        self.own_step = program.functions.has("step")
        self.optimizers = optimizers_of(program)
        self.clocks = {item: Clock.of(item, each_of(program.scheduler)) for item in self.optimizers}
        self.names = {id(program.tensor(name)): name for name in patterns}
        self.arrived: dict[float, _Changes] = {}  # at an optimizer, by the size of the gradients
        self.after: dict[float | None, _Changes] = {}  # the weights, by the size that the optimizer left
        self.update_lines: list[Place] = []
        self.writes = _Writes(program, self.names)
        self.batch = batch
        self._start = {name: as_array(program.tensor(name)) for name in patterns}
        self._held = {name for optimizer in self.optimizers for name in self._named(parameters_of(optimizer))}
        self._calls = 0
        self._updates: Counter[str] = Counter()
        self._awaited = set(self.optimizers)
        self._gradient = 0.0
        self._written: float | None = None
        self._kept: dict[str, torch.Tensor | None] = {}  # the weights before an update, unless it is to write others
        self._ticking = False

        stand_ins = {
            (optimizer, index): StandIn(optimizer, group)
            for optimizer in self.optimizers
            for index, group in enumerate(optimizer.param_groups)
            if group["params"]
        }
        with rewound(program), self._in_the_way():
            with watching_steps(program.model.parameters if self.own_step else tuple) as log:
                self.weights: dict[str, Description] = probes.examine_step(self._step, patterns, self._start)
            self.log: StepLog = log
            for name, seen in self.weights.items():
                seen["pace"] = self._updates[name] / self._calls
            self.groups = [group for key, item in stand_ins.items() for group in self._grouped(*key, item)]
            self._follow_rates()
        # The arrays serve only to compare what the step changed.
        self.arrived = {probes.LOUD_GRADIENT: self.arrived[probes.LOUD_GRADIENT]}
        del self.after[None]
        self._start = {}

    def _grouped(self, optimizer: Optimizer, index: int, stand_in: StandIn) -> Iterator[ParameterGroup]:
        clock = self.clocks[optimizer]
        members: dict[Any, list[str]] = {}
        for name in self._named(optimizer.param_groups[index]["params"]):
            seen = self.weights.get(name)
            around = probes.around_optimizer(seen, clock.seen[-1][index]) if seen and clock.seen else NOTHING_AROUND
            members.setdefault(tuple(around.items()), []).append(name)
        for items, names in members.items():
            yield ParameterGroup(tuple(names), clock, index, stand_in, dict(items))

    def _named(self, parameters: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {self.names[id(parameter)]: parameter for parameter in parameters if id(parameter) in self.names}

    def _step(self, gradient: float, written: float | None) -> tuple[Arrays, Arrays]:
        self._gradient, self._written = gradient, written
        arrived = self.arrived[gradient] = _Changes(self.patterns, gradient)
        for name, values in self._start.items():
            self._write(name, values)
        before = {optimizer: len(self.clocks[optimizer].seen) for optimizer in self._awaited}
        for _ in range(probes.MOST_CALLS):
            with (
                self.writes.watching() if self.own_step and written == probes.LOUD_WEIGHT else contextlib.nullcontext()
            ):
                self._call()
            waiting = {optimizer for optimizer, count in before.items() if len(self.clocks[optimizer].seen) == count}
            if not waiting:
                break
        self._awaited -= waiting
        after = self.after[written] = _Changes(self._start, 1) if written is None else _Changes(self.patterns, written)
        for name in arrived:
            after.note(name, self.program.tensor(name))
        return cast(Arrays, arrived), cast(Arrays, after)

    def _write(self, name: str, values: np.ndarray | torch.Tensor) -> None:
        self.program.tensor(name).data.copy_(torch.as_tensor(values))

    def _call(self) -> None:
        program = self.program
        self._calls += 1
        if self.own_step:
            program.step(self.batch)
            program.reset()
            return
        parameters = [program.tensor(name) for name in self.patterns]
        with program.functions.running(f"A training step of {program.functions.label}"):
            # Through autograd, so that the user's hooks on the parameters run.
            torch.autograd.backward(parameters, [item.new_zeros(()).expand_as(item) for item in parameters])
            for part in (*each_of(program.optimizer), *each_of(program.scheduler)):
                part.step()

    def _follow_rates(self) -> None:
        """Run on where the rates can't be foreseen from three steps."""
        clocks = [clock for clock in self.clocks.values() if clock.seen]
        regular = any(len(set(clock.ticks)) > 1 for clock in clocks)
        uses_scheduler = self.own_step and not regular and _reads(self.program.functions.table["step"], "scheduler")
        rare = [clock for clock in clocks if clock.schedulers and uses_scheduler]
        limit = probes.steps_to_watch(self._start)
        self._gradient, self._written = 0.0, None
        while (self._calls < limit and any(clock.hand_lines for clock in clocks)) or (
            self._calls < limit * _RARE_TICKS and any(len(set(clock.ticks)) < 2 for clock in rare)
        ):
            self._call()
        for clock in rare:
            clock.may_tick_later = len(set(clock.ticks)) < 2

    @contextlib.contextmanager
    def _in_the_way(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(around_updates(self.optimizers, self._before_update, self._after_update))
            for name in self.patterns:
                stack.enter_context(first_hook(self.program.tensor(name), functools.partial(self._made_up, name)))
            for scheduler in each_of(self.program.scheduler):
                if getattr(scheduler, "optimizer", None) in self.clocks and hasattr(scheduler, "step"):
                    tick = functools.partial(self._tick, scheduler, scheduler.step)
                    stack.enter_context(mock.patch.object(scheduler, "step", tick))
            for optimizer in self.optimizers:
                note = functools.partial(self._rate_set, self.clocks[optimizer])
                optimizer.param_groups[:] = [_WatchedGroup(group, note) for group in optimizer.param_groups]
            yield

    def _made_up(self, name: str, real: torch.Tensor) -> torch.Tensor:
        """Takes the place of all that the parameter held, so that gradients left uncleared hide no other mistake."""
        self.writes.forget_gradients()
        with unwatched():
            self.program.tensor(name).grad = None
            size = self._gradient if name in self._held else self._gradient * NEGLIGIBLE
            made_up = (torch.as_tensor(self.patterns[name]) * size).to(real.device, real.dtype)
            return made_up.to_sparse(1) if real.is_sparse else made_up

    def _before_update(self, optimizer: Optimizer) -> None:
        self.clocks[optimizer].seen.append(rates_of(optimizer))
        self.update_lines += user_places()[:1]
        self.writes.paused = True
        given = {name: item for name, item in self._named(parameters_of(optimizer)).items() if item.grad is not None}
        self._updates.update(given.keys())
        for name, parameter in given.items():
            if name not in self.arrived[self._gradient] and parameter.grad is not None:
                self.arrived[self._gradient].note(name, parameter.grad)
        self._kept = {name: parameter.clone() if self._written is None else None for name, parameter in given.items()}

    def _after_update(self, optimizer: Optimizer) -> None:
        for name, kept in self._kept.items():
            self._write(name, torch.as_tensor(self.patterns[name]) * (self._written or 0) if kept is None else kept)
        self._kept, self.writes.paused = {}, False

    def _tick(self, scheduler: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        clock = self.clocks[scheduler.optimizer]
        first = next(item for item in each_of(self.program.scheduler) if item.optimizer is clock.optimizer)
        if scheduler is first:
            clock.ticks.append(len(clock.seen))
        clock.tick_lines += user_places()[:1]
        # Told an epoch or a metric, it follows the step and not its own count.
        self._ticking = not args and not kwargs
        try:
            return step(*args, **kwargs)
        finally:
            self._ticking = False

    def _rate_set(self, clock: Clock) -> None:
        if not self._ticking:
            clock.hand_lines += user_places()[:2] or [self.program.functions.place("build")]


class _WatchedGroup(dict[str, Any]):
    def __init__(self, group: Mapping[str, Any], note: Callable[[], None]) -> None:
        super().__init__(group)
        self._note = note

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self._note()
        super().__setitem__(key, value)


class _Writes(TorchFunctionMode):
    """The user's lines that write to a gradient or to a parameter, however they spell it."""

    def __init__(self, program: Program, names: Mapping[int, str]) -> None:
        super().__init__()
        self.paused = False
        self.gradients: list[Place] = []
        self.weights: dict[str, list[Place]] = {}
        self._parameters = {name: program.tensor(name) for name in names.values()}
        self._owners: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        self._gradient_storages: weakref.WeakSet[torch.UntypedStorage] | None = None

    def watching(self) -> _Writes:
        """The step may have given the parameters other storages since the last call."""
        storages = {name: storage_of(parameter) for name, parameter in self._parameters.items()}
        self._owners.update({storage: name for name, storage in storages.items() if storage is not None})
        return self

    def forget_gradients(self) -> None:
        """A backward pass is making new ones."""
        self._gradient_storages = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name in ("__set__", "__setitem__", "__imul__", "__itruediv__", "__iadd__", "__isub__")
        in_place = in_place or (name.endswith("_") and not name.endswith(("__", "zero_", "grad_", "detach_")))
        if in_place and args and not self.paused and args[-1] is not None:
            self._note(func, next(tensors_in(args[0]), None))
        return func(*args, **(kwargs or {}))

    def _note(self, func: Any, written: torch.Tensor | None) -> None:
        storage = None if written is None else storage_of(written)
        if storage is None:
            return
        if self._gradient_storages is None:
            held = [storage_of(item.grad) for item in self._parameters.values() if item.grad is not None]
            self._gradient_storages = weakref.WeakSet(item for item in held if item is not None)
        if func == torch.Tensor.grad.__set__ or storage in self._gradient_storages:  # type: ignore[union-attr]
            self.gradients += user_places()[:2]
        elif storage in self._owners:
            self.weights.setdefault(self._owners[storage], []).extend(user_places()[:2])


@contextlib.contextmanager
def first_hook(parameter: torch.Tensor, hook: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """The user's own hooks, which may clip, must see the made-up gradient."""
    with parameter.register_hook(hook) as handle:
        hooks: Any = parameter._backward_hooks
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)
        yield


def _reads(function: Callable[..., Any], variable: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return True
    loads = [item.argval for item in dis.get_instructions(code) if "LOAD" in item.opname and "CONST" not in item.opname]
    return any(loaded == variable or (isinstance(loaded, tuple) and variable in loaded) for loaded in loads)
