"""Weights that both sides load: whether their values agree, and if not, what would make them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch

from portproof.checks.init.setup import Setup
from portproof.report.finding import Finding
from portproof.report.text import counted
from portproof.watch.lines import argument_lines


def error_between(expected: torch.Tensor, actual: torch.Tensor) -> float:
    expected, actual = expected.float(), actual.float()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    if expected.dtype == actual.dtype and torch.equal(expected, actual):
        return True
    return error_between(expected, actual) <= max(1e-5, *(torch.finfo(t.dtype).eps for t in (expected, actual)))


def weights_differ(setup: Setup, wrong: Mapping[str, torch.Tensor]) -> Finding:
    """`wrong` holds, for each of the port's tensors that differs, the values that it should have."""
    actual = {name: setup.tensors[name].detach() for name in wrong}
    name = max(wrong, key=lambda name: wrong[name].ndim)
    what, fix = _diagnose(name, wrong, actual)
    load = next((write for write in reversed(setup.history(name)) if setup.is_load(write)), None)
    places = load.places if load else ()
    return Finding(
        "weights-differ",
        "error",
        "init",
        f"Both sides load {counted(len(wrong), 'tensor')}, but end up with different values.",
        fix=fix,
        confirmed=True,
        port=tuple(wrong),
        where=(*(load.source[:1] if load else ()), *(argument_lines(places[0]) if places else ()), *places),
        port_does=f"{name} {what}",
        error=max(error_between(wrong[name], actual[name]) for name in wrong),
    )


def _diagnose(name: str, expected: Mapping[str, torch.Tensor], actual: Mapping[str, torch.Tensor]) -> tuple[str, str]:
    wanted, found = expected[name], actual[name]
    export = "`portproof export` writes the reference's weights as this model's state_dict."
    for other, values in expected.items():
        if other != name and values.shape == found.shape and agree(values, found):
            return f"holds the values of {other}", f"Pair the checkpoint's keys by name, not by their order. {export}"
    if not agree(wanted.flatten().sort().values, found.flatten().sort().values):
        factor = float((wanted * found).sum() / (wanted * wanted).sum())
        if agree(wanted * factor, found):
            return f"is {factor:.4g} times the reference's", f"Load it unscaled. {export}"
        return "holds other numbers", f"Check that both sides read the same file, and the same entry of it. {export}"
    axes = range(found.ndim)
    for order in itertools.permutations(axes):
        if found.permute(order).shape == wanted.shape and agree(wanted, found.permute(order)):
            return "has its axes in another order", f"Apply `.permute{order}` to what is loaded now. {export}"
    for flipped in (chosen for count in (1, 2) for chosen in itertools.combinations(axes, count)):
        if agree(wanted, found.flip(flipped)):
            return f"is reversed along axes {flipped}", f"Apply `.flip({flipped})` to what is loaded now. {export}"
    advice = "Move axes with permute, not reshape; a dense layer after a flatten also needs its columns reordered."
    return "holds the right numbers in another order", f"{advice} {export}"
