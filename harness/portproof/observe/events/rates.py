"""Copies of an optimizer and of its schedulers, which can be stepped without touching the real ones."""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


def rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0.0) for group in optimizer.param_groups]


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


def rates_ahead(schedulers: Sequence[Any], ticks: Sequence[int]) -> list[list[float]]:
    """Each group's rate after so many more steps of one optimizer's schedulers. `ticks` must rise."""
    optimizer = schedulers[0].optimizer
    groups = [{**copy.deepcopy({**group, "params": []}), "params": group["params"]} for group in optimizer.param_groups]
    copies = copy.deepcopy(list(schedulers), {id(optimizer): with_groups(optimizer, groups)})
    rates = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for taken, tick in zip([0, *ticks], ticks, strict=False):
            for scheduler in copies * (tick - taken):
                scheduler.step()
            rates.append(rates_of(copies[0].optimizer))
    return rates
