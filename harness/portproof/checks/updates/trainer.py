"""The step of a PyTorch side: its step(), or the default one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from portproof.checks.updates.hooks import FixedRandomness, around_updates, first_hook
from portproof.errors import UserError
from portproof.observe.events.patching import wrapped
from portproof.observe.record.program import Batch, Program, each_of
from portproof_shared.reachable import Reachable
from portproof_shared.trainer import Arrival, Cycle, StepTrial, Trainer
from portproof_shared.training_probes import Arrays


def optimizers_of(program: Program) -> list[Optimizer]:
    """Those that build() returned, or else those held by what it returned."""
    found = []
    for holder in (*each_of(program.optimizer), program.model):
        held = [holder] if isinstance(holder, Optimizer) else getattr(holder, "__dict__", {}).values()
        found += [item for item in held if isinstance(item, Optimizer)]
    return list(dict.fromkeys(found))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """In float32, or in float64 if it has that. It may share the tensor's memory."""
    return tensor.detach().to_dense().to("cpu", torch.promote_types(tensor.dtype, torch.float32)).numpy()


def _is_tensor(thing: Any) -> bool:
    return isinstance(thing, torch.Tensor)


class TorchTrainer(Trainer):
    """Use it in a `with` block, after which all but the model's weights is as it was."""

    def __init__(
        self, program: Program, weights: Mapping[str, torch.Tensor], patterns: Arrays, batch: Callable[[int], Batch]
    ) -> None:
        self.weights = dict(weights)
        start = {name: as_array(self.weights[name]) for name in patterns}
        super().__init__(start, patterns, program.functions.has("step"), program.functions.has("losses"))
        self.program, self.batch = program, functools.lru_cache(maxsize=4)(batch)
        self.optimizers = optimizers_of(program)
        self.names = {id(program.tensor(name)): name for name in program.built}
        self.randomness = FixedRandomness()
        self.in_update = False
        self.count = 0  # of the default step's calls
        self._trial, self._cycle = StepTrial(), Cycle(1, [], {})
        self._kept: dict[str, torch.Tensor] = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> TorchTrainer:
        self.program.load(self.weights)
        self.program.model.zero_grad()
        self._built, self._marks = Reachable(self._roots, _is_tensor), self.code().marks()
        largest = max([2**16, *(values.size for values in self.start.values())])
        held = [each for each in self._built.tensors.values() if id(each) not in self.names and each.is_leaf]
        self._tensors = [(each, each.detach().clone()) for each in held if _is_dense(each) and each.numel() <= largest]
        self._stack.callback(self._rewind)
        self._stack.enter_context(torch.random.fork_rng(devices=[]))
        # A step that saves a checkpoint now and then must not overwrite the user's; a plateau needs a real metric.
        self._stack.enter_context(wrapped(torch, "save", lambda *args, **kwargs: None))
        self._stack.enter_context(wrapped(ReduceLROnPlateau, "step", lambda *args, **kwargs: None))
        self._reached = list(self.patterns)  # the weights that the default step trains
        if self.has_losses and not self.own_step:
            with self._stack:
                self._reached = list(self.losses_gradient(0))
                self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *problem: Any) -> None:
        self._stack.close()

    @property
    def _roots(self) -> list[Any]:
        program = self.program
        return [
            *map(program.functions.table.get, ("step", "losses")),
            program.optimizer,
            program.scheduler,
            program.model,
        ]

    def code(self) -> Reachable:
        """What the step and the schedulers refer to, short of the networks."""
        roots = [self.program.functions.table.get("step"), self.program.scheduler]
        ends = torch.Tensor | torch.nn.Module | Optimizer | torch.amp.GradScaler
        return Reachable(roots, lambda thing: isinstance(thing, ends))

    def _rewind(self) -> None:
        self._built.restore()
        for tensor, value in self._tensors:
            tensor.data = tensor.data.copy_(value) if tensor.shape == value.shape else value.clone()
        self.program.model.zero_grad()
        self.count = 0

    def restart(self) -> None:
        self._rewind()
        self.program.load(self.weights)

    @contextlib.contextmanager
    def nudged(self, seed: int) -> Iterator[None]:
        """The weights start a hundred roundings off, so that a kink which rounding could cross is crossed."""
        exact, generator = self.weights, torch.Generator().manual_seed(seed // 2)
        noise = {name: torch.rand(exact[name].shape, generator=generator) * 2 - 1 for name in self.start}
        self.weights = exact | {name: exact[name] * (1 + 1e-5 * (-1) ** seed * noise[name]) for name in noise}
        try:
            yield
        finally:
            self.weights = exact

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        for name, array in values.items():
            self.program.tensor(name).data.copy_(torch.as_tensor(array))

    def read(self, names: Iterable[str]) -> Arrays:
        return {name: as_array(self.program.tensor(name)).copy() for name in names}

    def state(self) -> dict[str, Any]:
        found = Reachable(self._roots, _is_tensor)
        return {**found.numbers, **{path: each for path, each in found.tensors.items() if _is_dense(each)}}

    def shape(self, tensor: Any) -> Any:
        return tuple(tensor.shape)

    def value(self, tensor: Any) -> np.ndarray:
        return as_array(tensor)

    def assign(self, tensor: Any, number: float) -> None:
        tensor.data.fill_(number)

    def name_of(self, tensor: Any) -> str:
        return self.names.get(id(tensor), "")

    def marks(self) -> list[int]:
        return self._marks

    def losses(self, batch: int) -> dict[str, float]:
        with self.program.untouched(), self.randomness:
            terms = self.program.losses(self.batch(batch))
        return {name: float(term.detach()) for name, term in terms.items()}

    def losses_gradient(self, batch: int) -> Arrays:
        """Before any hook of the user's on a weight."""
        self._trial, self._cycle = StepTrial(), Cycle(1, [], {})
        with self._changing_gradients(), self.randomness, self.running():
            total = self.program.losses(self.batch(batch))["total"]
            if total.requires_grad:
                total.backward()
        self.program.model.zero_grad()
        self.program.reset()
        return self._cycle.computed

    def call(self, batch: int, trial: StepTrial) -> Cycle:
        self._trial, self._cycle = trial, Cycle(1, [], {})
        randomness = self.randomness if trial.size is None else contextlib.nullcontext()
        with self._changing_gradients(), around_updates(self._before, self._after), randomness, self.running():
            if self.own_step:
                self.program.step(self.batch(batch))
            else:
                self._default_step(batch)
        self.program.reset()
        return self._cycle

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self.program.functions.running(f"A training step of {self.program.functions.label}")

    def _default_step(self, batch: int) -> None:
        program = self.program
        program.model.zero_grad()
        if self._trial.size is None and self.has_losses:
            program.losses(self.batch(batch))["total"].backward()
        else:
            # Through autograd, so that the user's hooks on the parameters run.
            sparse = {id(each.weight) for each in program.model.modules() if getattr(each, "sparse", False) is True}
            parameters = [program.tensor(name) for name in self._reached]
            zeros = [each.new_zeros(()).expand_as(each) for each in parameters]
            given = [zero.to_sparse(1) if id(p) in sparse else zero for p, zero in zip(parameters, zeros, strict=True)]
            torch.autograd.backward(parameters, given)
        self.default_update()

    def default_update(self) -> None:
        for optimizer in each_of(self.program.optimizer):
            optimizer.step()
        self.count += 1
        for scheduler in each_of(self.program.scheduler):
            if getattr(scheduler, "t_in_epochs", False):
                raise UserError(
                    f"The {type(scheduler).__name__} of {self.program.functions.label} counts epochs, and portproof "
                    "can't know how long one is. Define step(), and advance the scheduler there as your loop does."
                )
            if hasattr(scheduler, "step_update"):  # timm's
                scheduler.step_update(self.count)
            else:
                scheduler.step()

    @contextlib.contextmanager
    def _changing_gradients(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in self.patterns:
                if (parameter := self.program.tensor(name)).requires_grad:
                    stack.enter_context(first_hook(parameter, functools.partial(self._changed, name)))
            yield

    def _changed(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        trial, computed = self._trial, self._cycle.computed
        if trial.size is None:
            changed = gradient * trial.factor
        else:
            changed = torch.as_tensor(self.made_up(name, trial.size)).to(gradient.device, gradient.dtype)
            changed = changed.to_sparse(1) if gradient.is_sparse else changed
        computed[name] = computed.get(name, 0) + self.take(name, as_array(changed))
        return changed

    def _before(self, optimizer: Optimizer) -> None:
        self.in_update = True
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer divides by the loss scale itself
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                name, gradient = self.name_of(parameter), parameter.grad
                if name in self.patterns and gradient is not None:
                    values = self.take(name, as_array(gradient)) / float(1 if scale is None else scale)
                    rate = float(group.get("lr") or 0.0)
                    self._cycle.arrivals.append(Arrival(name, values, rate, optimizer, gradient.is_sparse))
                    if self._trial.keep is not None:
                        self._kept[name] = self._instead(name, parameter)

    def _instead(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        trial = self._trial
        return torch.as_tensor(self.patterns[name]) * trial.written if trial.written else parameter * (trial.keep or 0)

    def _after(self, optimizer: Optimizer) -> None:
        while self._kept:
            name, values = self._kept.popitem()
            self.program.tensor(name).data.copy_(values)
            # So that gradients which are never cleared hide no other mistake.
            if (gradient := self.program.tensor(name).grad) is not None:
                gradient.zero_()
        self.in_update = False


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta
