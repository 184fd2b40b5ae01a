"""Watching a PyTorch script's loop: its loaders, its backward passes, and all that it does around each update."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from portproof.errors import UserError
from portproof.frontends.script import calls
from portproof.frontends.script.calls import Recipe
from portproof.frontends.script.dataflow import Dataflow
from portproof.observe.events.build import BuildLog
from portproof.observe.events.patching import wrapped
from portproof.observe.events.rates import rates_of
from portproof.observe.events.steps import StepLog, parameters_of, watching_steps
from portproof.observe.events.tensors import tensors_in, unwatched
from portproof_shared.ownership import owner
from portproof_shared.scripts import flow
from portproof_shared.scripts.flow import Op, Value
from portproof_shared.scripts.frames import Frame, located, user_frames
from portproof_shared.scripts.script import Enough, mentioned
from portproof_shared.scripts.watch import Phase, Update, sum_of, witnesses

LOSS_SCALE = 2.0**16  # a GradScaler's first
SETS_A_RATE = r"""\[["']lr["']\] *[*/-]?=[^=]|lr_scheduler_step|step_update"""
_MOST_FOLLOWERS = 64
_COASTING_SECONDS = 20


@dataclass
class FirstStep:
    """An optimizer before its first update, and the script's own writes to its weights and gradients around that."""

    state: dict[Any, Any]
    groups: list[dict[str, Any]]
    before: list[Op]
    after: list[Op] = field(default_factory=list)
    branches: bool = False  # Python decided something from a gradient


class ScriptWatch(Dataflow):
    log: StepLog

    def __init__(
        self, build: BuildLog, steps: int | None, progress: Callable[[int], None], horizon: Callable[[], int]
    ) -> None:
        """`horizon` gives the number of updates within which the reference's rates are known to change."""
        super().__init__(steps, progress)
        self.build, self._horizon = build, horizon
        self.coasts_until: tuple[int, float] | None = None  # a step and a time; meanwhile only rates are noted
        self.starts: dict[Phase, list[tuple[torch.Tensor, torch.Tensor]]] = {}  # the weights before its first update
        self.variables: dict[str, nn.Module] = {}  # the script's own names for its modules
        self.with_gradient: list[torch.Tensor] = []
        self.plateau_steps: list[tuple[Frame, ...]] = []
        self._effects: list[Op] = []
        self._branches = False
        self._stepping: list[Optimizer] = []
        self._loaders: dict[int, tuple[Frame, ...]] = {}
        self._iterators: Any = weakref.WeakKeyDictionary()
        self._batches: Any = weakref.WeakKeyDictionary()  # the loader of each value
        self._training_loader: Any = None
        self._witnesses: dict[Phase, list[torch.Tensor]] = {}
        self._tables: dict[Any, tuple[Callable[[], Any], tuple[Frame, ...]]] = {}

    def parameters(self) -> list[torch.Tensor]:
        return [each for optimizer in self.build.optimizers for each in parameters_of(optimizer)]

    @property
    def has_optimizer(self) -> bool:
        return bool(self.build.optimizers)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def call_module(call: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return self.call(module, lambda: call(module, *args, **kwargs), args, kwargs)

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            return self.call(function, lambda: real_apply.__func__(function, *args, **kwargs), args, kwargs)

        real_apply = vars(torch.autograd.Function)["apply"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
            stack.enter_context(register_optimizer_step_post_hook(self._after_update))
            self.log = stack.enter_context(watching_steps(self.parameters))
            stack.callback(setattr, torch.autograd.Function, "apply", real_apply)
            torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment, method-assign]
            for holder, name, wrapper in (
                (nn.Module, "_call_impl", call_module),
                (nn.Module, "zero_grad", self._zero_grad),
                (Optimizer, "zero_grad", self._zero_grad),
                (torch.nn.utils, "clip_grad_norm_", self._clip),
                (torch.nn.utils, "clip_grad_value_", self._clip),
                (DataLoader, "__init__", self._make_loader),
                (DataLoader, "__iter__", self._iterate),
                (_BaseDataLoaderIter, "__next__", self._next_batch),
                # When it acts is a matter of chance, so only its settings can be compared.
                (ReduceLROnPlateau, "step", self._step_on_plateau),
                (torch.autocast, "__enter__", lambda enter, context: context),
                (torch.autocast, "__exit__", lambda *args: False),
                (torch.amp.GradScaler, "__init__", _switched_off),
                (torch.amp.GradScaler, "scale", self._scale),
                (torch.amp.GradScaler, "unscale_", self._unscale),
                (torch.amp.GradScaler, "step", self._unscale),
            ):
                stack.enter_context(wrapped(holder, name, wrapper))
            stack.enter_context(self.following())
            yield

    def _step_on_plateau(self, *args: Any, **kwargs: Any) -> None:
        if not self.coasts_until:
            self.plateau_steps.append(user_frames())

    def _make_loader(self, make: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        make(loader, *args, **kwargs)
        self._loaders[id(loader)] = user_frames()
        known = self._training_loader
        if known is not None and self._loaders.get(id(known)) == user_frames() and _length(known) == _length(loader):
            self._training_loader = loader  # made anew for each epoch

    def _iterate(self, iterate: Any, loader: Any) -> Any:
        if loader is self._training_loader and self.epochs[-1:] != [len(self.order)]:
            self.epochs.append(len(self.order))
        with self.paused():  # so it stays in the workers that are forked here
            iterator = iterate(loader)
        self._iterators[iterator] = loader
        return iterator

    def _next_batch(self, take: Any, iterator: Any) -> Any:
        if not self.is_watching:
            return take(iterator)
        with self.paused():
            batch = take(iterator)
            loader = self._iterators.get(iterator)
            for value in map(self.value, tensors_in(batch)):
                value.frames, self._batches[value] = self._loaders.get(id(loader), ()), loader
        return batch

    def on_backward(self, roots: list[torch.Tensor]) -> None:
        self._effects, self._branches = [op for op in self._effects if op.recipe.function is _scaled][-1:], False
        for number, root in enumerate(roots):
            value = self.value(root)
            with unwatched():
                value.content = root.detach().clone()
            self.gradient(value, _reached(value), user_frames() + user_frames()[-1:] * number)
        if not self.phases:
            self._note_names()

    def _note_names(self) -> None:
        frame: Any = sys._getframe()
        while frame is not None:
            if owner(frame.f_code.co_filename) == "user":
                found = {**frame.f_globals, **frame.f_locals}
                found |= {} if isinstance(found.get("self"), nn.Module) else getattr(found.get("self"), "__dict__", {})
                self.variables |= {name: each for name, each in found.items() if isinstance(each, nn.Module)}
            frame = frame.f_back

    def on_branch(self, value: Value) -> None:
        self._branches |= value.held and any(
            calls.name_of(op.recipe.function) == "grad" for op in flow.ancestry([value])
        )

    def on_write(self, op: Op, written: list[torch.Tensor]) -> None:
        name = calls.name_of(op.recipe.function)
        in_place = calls.is_in_place(name)
        is_setting = name == "requires_grad_" or (name == "__set__" and len(op.reads) < 2)
        if in_place and not is_setting and name != "zero_" and self.passes:
            self._effects.append(op)
        if is_setting or (op.kind == flow.VIEW and not in_place):
            return
        shapes = {each.shape for weights in self._witnesses.values() for each in weights}
        for position, tensor in enumerate(written):
            if tensor.shape in shapes and len(self._tables) < _MOST_FOLLOWERS:
                target = _written(op.reads[position]) if in_place else None
                table = target.content if target is not None and target.held and target.op is None else tensor
                key = (
                    (id(table) if isinstance(table, nn.Parameter) else table.data_ptr())
                    if in_place
                    else (op.recipe.frames, table.shape)
                )
                getter = (lambda held=table: held) if in_place else weakref.ref(table)
                self._tables[key] = getter, op.recipe.frames

    def _effect(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        arguments, tensors = calls.hollowed((args, kwargs))
        reads = [self.value(tensor) for tensor in tensors]
        self._effects.append(Op(flow.OTHER, reads, reads, Recipe(function, arguments, user_frames(), False)))

    def _clip(self, clip: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_watching:
            return clip(parameters, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        with self.paused():
            self._effect(functools.partial(_clipped, clip.__name__), parameters, *args, **kwargs)
            return clip(parameters, *args, **kwargs)

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        """The scaler is off. Its effect on the gradients is replayed, so that clipping before unscale_() shows."""
        if scaler.is_wanted and self.is_watching:
            self._effects = []
            self._effect(_scaled, self.parameters(), LOSS_SCALE)
        return scale(scaler, outputs)

    def _unscale(self, call: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = parameters_of(optimizer)
        done = [op for op in self._effects if op.recipe.function is _unscaled and op.reads[0].content is parameters[0]]
        if scaler.is_wanted and self.is_watching and not done:
            self._effect(_unscaled, parameters)
        return call(scaler, optimizer, *args, **kwargs)

    def _zero_grad(self, clear: Any, holder: Any, *args: Any, **kwargs: Any) -> None:
        if not self.is_watching:
            return clear(holder, *args, **kwargs)
        with self.paused():
            held = parameters_of(holder) if isinstance(holder, Optimizer) else holder.parameters()
            self.cleared(sum_of(self.value(each).weights for each in held))
            return clear(holder, *args, **kwargs)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.coasts_until and not self._stepping:
            self._coast(optimizer, *self.coasts_until)
        if self._stepping or not self.is_watching:
            self._stepping.append(optimizer)
            return None
        if isinstance(optimizer, LBFGS):
            raise UserError("The port trains with L-BFGS, whose steps portproof can't follow.")
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if callable(closure):  # as under Lightning, where it holds the whole forward and backward pass
            with torch.enable_grad():
                closure()
        self._stepping.append(optimizer)
        self._paused = True
        if self.has_enough():
            if self._steps is not None or self._has_forecast():
                raise Enough
            self.coasts_until = self._horizon(), time.process_time() + _COASTING_SECONDS
            self._coast(optimizer, *self.coasts_until)
            return args[:1], {}
        self.build.close()
        with unwatched():
            self._note_update(optimizer)
        return args[:1], {}

    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        self._paused = bool(self._stepping or self.coasts_until)

    def _has_forecast(self) -> bool:
        """Whether its rates can be read ahead from its schedulers."""
        ticks = {(event.scheduler.optimizer, event.steps_before) for event in self.log.scheduler_steps}
        counts = Counter(optimizer for optimizer, _ in ticks)
        made = [each for each in self.log.schedulers if not isinstance(each, ReduceLROnPlateau)]
        return not mentioned(SETS_A_RATE) and all(counts[each.optimizer] > 1 for each in made)

    def _coast(self, optimizer: Optimizer, step: int, deadline: float) -> None:
        for seen in (phase.rates[id(optimizer)] for phase in self.phases if id(optimizer) in phase.rates):
            seen.append(rates_of(optimizer))
        fewest = min(len(seen) for phase in self.phases for seen in phase.rates.values())
        if fewest > step or time.process_time() > deadline:
            raise Enough

    def _note_update(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        weights = sum_of(self.value(each).weights for each in parameters)
        update = Update(optimizer, weights, user_frames(), None)
        if self.phase_of(update) is None:
            groups = [
                {**copy.deepcopy({**group, "params": []}), "params": group["params"]}
                for group in optimizer.param_groups
            ]
            state = {key: copy.deepcopy(held) for key, held in optimizer.state.items()}
            update = update._replace(detail=FirstStep(state, groups, self._effects, branches=self._branches))
            self.with_gradient += [each for each in parameters if each.requires_grad]
        self._effects = update.detail.after if update.detail else []
        phase = self.update(update, rates_of(optimizer))
        if phase is None:
            return
        if phase not in self.starts:
            self._meet(phase, parameters)
        trained = sum_of(each.weights for each in self.phases)
        for weight in self._witnesses[phase]:
            for key, (getter, frames) in self._tables.items():
                table = getter()
                leaf = self.value(table) if isinstance(table, nn.Parameter) or id(table) in self.buffers else None
                if table is not None and table.shape == weight.shape and not (leaf and leaf.weights & trained):
                    arrays = table.detach().float().numpy(), weight.detach().float().numpy()
                    self.follow(phase, key, *arrays, frames, leaf)
                    phase.followers[key].places = phase.followers[key].places or located(frames)

    def _meet(self, phase: Phase, parameters: list[torch.Tensor]) -> None:
        read = {value for op in flow.ancestry(phase.roots) for value in op.reads}
        held = {
            id(each): each for each in (*self.parameters(), *(v.content for v in read if v.op is None and v.weights))
        }
        self.starts[phase] = [(each, each.detach().clone()) for each in held.values()]
        moved = [each for each in parameters if each.grad is not None]
        self._witnesses[phase] = [
            moved[at] for at in witnesses({at: tuple(each.shape) for at, each in enumerate(moved)})
        ]
        for table in (each.content for each in phase.variables):  # a target network is read before it is written
            if any(table is not weight and table.shape == weight.shape for weight in self._witnesses[phase]):
                self._tables.setdefault(id(table), (weakref.ref(table), ()))
        if self._training_loader is None:
            self._training_loader = next((self._batches[value] for value in read if value in self._batches), None)
        self.epoch_length = _length(self._training_loader)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # there is no loader, or it has no length
        return None


def _reached(root: Value) -> int:
    """The weights that a gradient may reach."""
    stops = {value for op in flow.ancestry([root]) for value in op.reads if value.op and _stops_gradient(value.op)}
    return sum_of(v.weights for op in flow.ancestry([root], stops) for v in op.reads if v.op is None) or root.weights


def _stops_gradient(op: Op) -> bool:
    recipe = op.recipe
    return calls.name_of(recipe.function) in ("detach", "data") or not (recipe.call or recipe).with_gradient


def _written(value: Value) -> Value:
    """The tensor that a write to this one changes."""
    while value.op is not None and value.op.reads:
        name = calls.name_of(value.op.recipe.function)
        if not (
            (value.op.kind in (flow.VIEW, flow.SELECT) and name != "clone") or calls.is_in_place(name) or name == "grad"
        ):
            break
        value = value.op.reads[value.index if name.startswith("_foreach") else 0]
    return value


def effects_on(ops: list[Op], weights: int) -> list[Op]:
    """Those that change these weights or their gradients."""
    return [
        op for op in ops if ((value := _written(op.reads[0])).op is None and value.weights & weights) or _is_ours(op)
    ]


def _is_ours(op: Op) -> bool:
    return getattr(op.recipe.function, "func", op.recipe.function) in (_clipped, _scaled, _unscaled)


def _clipped(name: str, *args: Any, **kwargs: Any) -> None:
    getattr(torch.nn.utils, name)(*args, **kwargs)


def _scaled(parameters: list[torch.Tensor], factor: float) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor)


def _unscaled(parameters: list[torch.Tensor]) -> None:
    _scaled(parameters, 1 / LOSS_SCALE)


def _switched_off(make: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
    make(scaler, enabled=False)
    scaler.is_wanted = kwargs.get("enabled", True)
