"""Real training steps of a PyTorch side, from given weights, with each loss term read before each step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.optim import Optimizer

from portproof.checks.updates.optimizers import around_updates, as_array, optimizers_of, rewound
from portproof.checks.updates.rules import Rule, Stepper
from portproof.observe.record.program import Batch, Program

Curves = dict[str, list[float]]

# A hundred times float32's rounding, so that a kink which rounding could cross is crossed one way or the other.
_NUDGE = 1e-5


@dataclass(frozen=True)
class Corrections:
    """What takes the `framework` differences out of a port."""

    rules: Mapping[str, Rule] = field(default_factory=dict)  # by weight, in place of its optimizer's
    frozen: Sequence[str] = ()


@dataclass(frozen=True)
class Trainer:
    program: Program
    start: Mapping[str, torch.Tensor]
    batches: Sequence[Batch]
    draws: Callable[[int], contextlib.AbstractContextManager[object]] = lambda step: contextlib.nullcontext()
    corrections: Corrections = Corrections()
    nudge: int = 0  # if not 0, the weights start a little off: in a direction for each size, and its opposite
    on_terms: Callable[[Mapping[str, torch.Tensor]], None] = lambda terms: None

    def run(self) -> Curves:
        program, curves = self.program, Curves()
        own_step = program.functions.has("step")
        program.load(self.start)
        with rewound(program), self._corrected():
            self._nudge()
            for step, batch in enumerate(self.batches):
                is_last = step == len(self.batches) - 1
                if own_step or is_last:
                    with program.untouched(), self._drawing(step):
                        terms = program.losses(batch)
                if not is_last:
                    with self._drawing(step):
                        result = program.step(batch)
                    terms = terms if own_step else result
                program.reset()
                self.on_terms(terms)
                for name, term in terms.items():
                    curves.setdefault(name, []).append(float(term.detach()))
        return curves

    @contextlib.contextmanager
    def _drawing(self, step: int) -> Iterator[None]:
        # A draw that is not shared differs between nudged runs, and so counts as the port's own drift.
        torch.default_generator.manual_seed(1000 * abs(self.nudge) + step)
        with self.draws(step):
            yield

    def _nudge(self) -> None:
        generator = torch.Generator().manual_seed(abs(self.nudge))
        for name in self.start if self.nudge else ():
            tensor = self.program.tensor(name).data
            noise = torch.rand(tensor.shape, generator=generator).to(tensor) * 2 - 1
            tensor.addcmul_(tensor, noise, value=_NUDGE * np.sign(self.nudge))

    @contextlib.contextmanager
    def _corrected(self) -> Iterator[None]:
        program = self.program
        steppers = {id(program.tensor(name)): Stepper(rule) for name, rule in self.corrections.rules.items()}
        results: list[tuple[torch.Tensor, np.ndarray]] = []

        def before(optimizer: Optimizer) -> None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if id(parameter) in steppers and parameter.grad is not None:
                        update = steppers[id(parameter)].update
                        results.append(
                            (parameter, update(as_array(parameter), as_array(parameter.grad), float(group["lr"])))
                        )

        def after(optimizer: Optimizer) -> None:
            while results:
                parameter, values = results.pop()
                parameter.copy_(torch.as_tensor(values))

        with contextlib.ExitStack() as stack:
            if steppers:
                stack.enter_context(around_updates(optimizers_of(program), before, after))
            for name in self.corrections.frozen:
                stack.callback(program.tensor(name).requires_grad_, True)
                program.tensor(name).requires_grad_(False)
            yield
