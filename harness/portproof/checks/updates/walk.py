"""The rates of a PyTorch side over a whole run: its step is called again and again, with the work stubbed out."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from portproof.checks.updates.trainer import TorchTrainer
from portproof.ir.place import Place
from portproof.observe.record import setting
from portproof.observe.record.places import user_places
from portproof_shared.ownership import owner
from portproof_shared.trainer import StepTrial

MOST_SECONDS = 120.0
_STUBBED_COUNTS = (
    "num_batches_tracked",
    "n_averaged",
    "_growth_tracker",
)  # that no rate goes by


@dataclass
class Walk:
    rates: dict[str, list[float]]  # by weight, at each of its updates; the weights of a group share one list
    set_at: list[Place] = field(default_factory=list)  # where the step sets a rate itself
    raised: Exception | None = None  # what ended it early


def may_change_rates(trainer: TorchTrainer) -> bool:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    is_scheduled = trainer.program.scheduler is not None or any("initial_lr" in group for group in groups)
    return is_scheduled or not {"param_groups", "lr"}.isdisjoint(trainer.code().names) or _is_wrapped(trainer)


def _is_wrapped(trainer: TorchTrainer) -> bool:
    held = trainer.program.optimizer
    return held is not None and not isinstance(held, Optimizer | list | tuple | Mapping)


def walk(trainer: TorchTrainer, updates: int) -> Walk:
    """A first cycle is real. If the stubs then upset the step, or stop one of its counters, it runs with fewer."""
    for stubs_model in (True, False):
        walker = _Walker(trainer, stubs_model)
        if walker.run(updates):
            break
    return walker.walk


class _Walker:
    def __init__(self, trainer: TorchTrainer, stubs_model: bool) -> None:
        self.trainer, self._stubs_model = trainer, stubs_model
        self.walk = Walk({})
        self._series: dict[int, list[float]] = defaultdict(list)  # by the id of a group's first parameter
        self._counts: dict[Optimizer, list[Any]] = {}

    def run(self, updates: int) -> bool:
        trainer, program = self.trainer, self.trainer.program
        trainer.restart()
        first = trainer.cycle(StepTrial(0.0))
        for name, arrival in first.first.items():
            group = group_of(arrival.optimizer, program.tensor(name))
            series = self.walk.rates[name] = self._series[id(group["params"][0])]
            series[:] = [each.rate for each in first.arrivals if each.name == name]
        step = trainer.default_update
        if trainer.own_step:
            fixed = {"model": program.model, "optimizer": program.optimizer, "scheduler": program.scheduler}
            args, kwargs = program.functions.arguments("step", fixed, trainer.batch(0))
            step = functools.partial(program.functions.table["step"], *args, **kwargs)
        before = trainer.scalars()
        moves_tensors = not {"cuda", "to"}.isdisjoint(trainer.code().names) or not self._stubs_model
        with (
            setting.on_cpu() if moves_tensors else contextlib.nullcontext(),
            warnings.catch_warnings(),
            trainer.running(),
        ):
            warnings.simplefilter("ignore")
            try:
                with self._stubs(self._stubs_model), self._noting_lines():
                    for _ in range(2 * trainer.length):
                        step()
            except Exception as problem:
                self.walk.raised = problem
                return False
            if self._stubs_model and self._has_stopped(before):
                return False
            self._run_on(step, updates)
        return True

    def _run_on(self, step: Callable[[], Any], updates: int) -> None:
        deadline, slowest = time.monotonic() + MOST_SECONDS, min(self._series.values(), key=len)
        while len(slowest) < updates and time.monotonic() < deadline and not self.walk.raised:
            try:
                with self._stubs(self._stubs_model):
                    while len(slowest) < updates and time.monotonic() < deadline:
                        step()
            except Exception as problem:
                if is_from_scheduler(problem) or self._raises_unstubbed(step):
                    self.walk.raised = problem

    def _raises_unstubbed(self, step: Callable[[], Any]) -> bool:
        """Something that the step does only now and then, such as a validation, may have tripped over a stub."""
        try:
            with self._stubs(False):
                step()
        except Exception:
            return True
        return False

    def _has_stopped(self, before: Mapping[str, float]) -> bool:
        """A model may count its own calls, and the rate may go by that count."""
        now = self.trainer.scalars()
        counts = [path for path, pace in self.trainer.counters.items() if pace == int(pace) and path in before]
        return any(now.get(path) == before[path] for path in counts if not path.endswith(_STUBBED_COUNTS))

    def _update(self, optimizer: Optimizer, closure: Any = None) -> None:
        """Notes the rates, and counts as the optimizer would."""
        for group in optimizer.param_groups:
            if group["params"] and id(group["params"][0]) in self._series:
                self._series[id(group["params"][0])].append(float(group["lr"]))
        if optimizer not in self._counts and optimizer.state:
            states = [each for each in (*optimizer.state.values(), *optimizer.param_groups) if "step" in each]
            tensors = [each for each in states if isinstance(each["step"], torch.Tensor)]
            for each in tensors:
                each["step"] = tensors[0]["step"]
            self._counts[optimizer] = tensors[:1] or states
        for state in self._counts.get(optimizer, ()):
            state["step"] += 1

    @contextlib.contextmanager
    def _stubs(self, of_model: bool) -> Iterator[None]:
        trainer = self.trainer
        stubs: list[tuple[Any, str, Any]] = [
            (cls, "step", _method(self._update)) for cls in {*map(type, trainer.optimizers)}
        ]
        for optimizer in {each for each in trainer.optimizers if "step" in vars(each)}:
            stubs.append((optimizer, "step", functools.partial(self._update, optimizer)))
        if trainer.own_step and of_model:
            stubs += _model_stubs(trainer)
        with contextlib.ExitStack() as stack:
            for holder, name, stub in stubs:
                is_table = isinstance(holder, dict)
                stack.enter_context(_item(holder, name, stub) if is_table else mock.patch.object(holder, name, stub))
            yield

    @contextlib.contextmanager
    def _noting_lines(self) -> Iterator[None]:
        places = self.walk.set_at

        class Group(dict[str, Any]):
            def __setitem__(self, key: str, value: Any) -> None:
                if key == "lr" and owner(sys._getframe(1).f_code.co_filename) == "user":
                    places.extend(user_places()[:2])
                super().__setitem__(key, value)

        for optimizer in self.trainer.optimizers:
            optimizer.param_groups[:] = map(Group, optimizer.param_groups)
        try:
            yield
        finally:
            for optimizer in self.trainer.optimizers:
                optimizer.param_groups[:] = map(dict, optimizer.param_groups)


def is_from_scheduler(problem: Exception) -> bool:
    return any("scheduler" in frame.filename for frame in traceback.extract_tb(problem.__traceback__))


def group_of(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    return next(group for group in optimizer.param_groups if any(each is parameter for each in group["params"]))


def _model_stubs(trainer: TorchTrainer) -> list[tuple[Any, str, Any]]:
    """The networks and the loss functions repeat their first results, and a model has but one small parameter."""
    nothing = _method(lambda *_, **__: None)
    norm = torch.ones(())
    stubs: list[tuple[Any, str, Any]] = [
        (torch.Tensor, "backward", nothing),
        (Optimizer, "zero_grad", nothing),
        (nn.Module, "zero_grad", nothing),
        (nn.Module, "train", _method(lambda module, *_, **__: module)),
        (nn.Module, "__call__", _remembering(nn.Module.__call__, id)),
        (torch.optim.swa_utils.AveragedModel, "update_parameters", nothing),
        (torch.amp.GradScaler, "scale", lambda scaler, loss: loss),
        (torch.amp.GradScaler, "step", lambda scaler, optimizer, *args, **kwargs: optimizer.step()),
        (torch.amp.GradScaler, "unscale_", nothing),
        (torch.amp.GradScaler, "update", nothing),
    ]
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        stubs.append((nn.utils, name, lambda *args, **kwargs: norm))
    for name in ("parameters", "named_parameters"):
        stubs.append((nn.Module, name, _smallest(name == "named_parameters")))
    table = getattr(trainer.program.functions.table["step"], "__globals__", {})
    functions = [(table, "losses")] * callable(table.get("losses"))
    functions += [(vars(F), name) for name in vars(F) if name.endswith("_loss") or "entropy" in name]
    return stubs + [(holder, name, _remembering(holder[name], type)) for holder, name in functions]


def _smallest(with_name: bool) -> Callable[..., Iterator[Any]]:
    named_parameters = nn.Module.named_parameters
    found: dict[nn.Module, list[Any]] = {}

    def parameters(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if module not in found:
            smallest = sorted(named_parameters(module), key=lambda item: item[1].numel())[:1]
            found[module] = [item if with_name else item[1] for item in smallest]
        return iter(found[module])

    return parameters


def _remembering(function: Callable[..., Any], kind: Callable[[Any], Any]) -> Callable[..., Any]:
    """Computes once for each kind of first argument, and shapes of the arguments."""
    results: dict[Any, Any] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        key = (args and kind(args[0]), *(each.shape for each in args if isinstance(each, torch.Tensor)))
        if key not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return call


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


@contextlib.contextmanager
def _item(table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before, table[name] = table[name], value
    try:
        yield
    finally:
        table[name] = before
