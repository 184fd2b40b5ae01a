"""The reference's optimizer state as the port's, proved by the next step that both take from it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from portproof.checks.comparison import Comparison
from portproof.checks.updates.sides import SampledElements, port_trainer
from portproof.checks.updates.trainer import TorchTrainer
from portproof.errors import UserError
from portproof.ledger.distance import root_mean_square
from portproof.observe.events.rates import rates_ahead
from portproof.observe.record.program import each_of
from portproof_shared.trainer import NEXT_STEP

_LIMIT = 0.02  # of the step, by norm; where epsilon goes accounts for less
_ROLES = {
    **dict.fromkeys(("exp_avg", "grad_avg", "mean"), "mean"),
    **dict.fromkeys(("exp_avg_sq", "square_avg", "sum", "square"), "square"),
    **dict.fromkeys(("momentum_buffer", "velocity"), "velocity"),
    "max_exp_avg_sq": "largest",
}


def optimizer_state(comparison: Comparison) -> tuple[dict[str, Any], str]:
    """The state_dict, and what to tell the user of it."""
    trace = comparison.reference.trace
    section = trace.section("optimizer") if trace else None
    if trace is None or section is None:
        raise UserError("--optimizer needs a TensorFlow reference, and no stored trace.")
    with port_trainer(comparison, "built") as port:
        if len(port.optimizers) != 1:
            raise UserError("--optimizer needs a port whose build() returns one optimizer.")
        samples = SampledElements(comparison, [name for name in port.patterns if comparison.mapping.of_port(name)])
        port.positions.update(samples.positions)
        wanted = samples.in_port_layout({name: trace.array(f"optimizer/move/{name}") for name in section["weights"]})
        tried = []
        # Keras keeps the rate, and for SGD a minus sign, inside its velocity.
        has_velocity = section["rate"] and any(role == "velocity" for role, _ in section["slots"])
        for factor in (1.0, -1.0, 1 / section["rate"], -1 / section["rate"]) if has_velocity else (1.0,):
            state = _converted(comparison, port, section, factor)
            port.restart()
            port.optimizers[0].load_state_dict(copy.deepcopy(state))
            before = port.look(wanted)
            port.call(0, NEXT_STEP)
            gaps = [after - before[name] - wanted[name] for name, after in port.look(wanted).items()]
            size = root_mean_square(np.concatenate([np.zeros(0), *wanted.values()]))
            tried.append((root_mean_square(np.concatenate(gaps)) / size if size else np.inf, state))
    error, state = min(tried, key=lambda each: np.nan_to_num(each[0], nan=np.inf))
    if not error <= _LIMIT:
        raise UserError(
            f"Nothing was written. From the converted state, the port's next step differs from the reference's by "
            f"{error:.1e}. Run `portproof compare` to see how the optimizers differ."
        )
    return state, f"It is that of update {section['count']:,}, and the next step agrees within {error:.1e}."


def _converted(comparison: Comparison, port: TorchTrainer, section: Mapping[str, Any], factor: float) -> dict[str, Any]:
    """One step lets the port's optimizer lay out its own state, which is then filled."""
    trace, mapping, optimizer, count = (
        comparison.reference.trace,
        comparison.mapping,
        port.optimizers[0],
        section["count"],
    )
    assert trace is not None

    def slot(role: str, weight: str) -> torch.Tensor:
        return torch.as_tensor(trace.array(f"optimizer/{role}/{weight}"))

    port.restart()
    schedulers = [
        each for each in each_of(port.program.scheduler) if isinstance(each, torch.optim.lr_scheduler.LRScheduler)
    ]
    rates = rates_ahead(schedulers, [count])[0] if schedulers else [group["lr"] for group in optimizer.param_groups]
    port.call(0, NEXT_STEP)
    slots = {tuple(each) for each in section["slots"]}
    for parameter, state in optimizer.state.items():
        name = port.name_of(parameter)
        for key, value in state.items():
            role = _ROLES.get(key, "")
            if key == "step":
                state[key] = value.fill_(count) if isinstance(value, torch.Tensor) else count
            elif mapping.of_port(name) and all((role, other) in slots for other in mapping.pairs[name]):
                stored = mapping.value(name, functools.partial(slot, role))
                offset = mapping.value(name, lambda other: torch.zeros(comparison.reference.weights[other].shape))
                value.copy_((stored - offset) * (factor if role == "velocity" else 1))
            elif value is not None:
                raise UserError(
                    f"Nothing was written. The reference's optimizer has no counterpart of `{key}` for {name}."
                )
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group.update({"lr": rate}, **{key: count for key in ("updates", "step") if key in group})
    return copy.deepcopy(optimizer.state_dict())
