"""Weights that both sides load: whether their values agree, and if not, what would make them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from portproof.checks.init import edits
from portproof.checks.init.setup import Setup
from portproof.ledger.distance import distance
from portproof.observe.events.lines import argument_lines
from portproof.report.finding import Finding
from portproof.report.text import counted

Expected = Callable[[str], torch.Tensor]  # the values that one of the port's tensors should have, made when asked for
_NEIGHBOURS = 64  # of the same shape, among which a tensor's values are looked for


def limit(*tensors: torch.Tensor) -> float:
    return max(1e-5, *(torch.finfo(tensor.dtype).eps for tensor in tensors))


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return distance(actual.float(), expected.float())


def _agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    return _error(actual, expected) <= limit(expected, actual)


def weights_differ(setup: Setup, wrong: Sequence[str], expected: Expected) -> Finding:
    actual = {name: setup.tensors[name].detach() for name in wrong}
    # Most axes show most ways to go wrong, and the diagnosis sorts the tensor, so a small one is best.
    name = max(wrong, key=lambda name: (actual[name].ndim, actual[name].numel() <= 2**22))
    same_shape = [other for other in wrong if other != name and actual[other].shape == actual[name].shape]
    what, fix, mend = _diagnose(expected(name), actual[name], same_shape[:_NEIGHBOURS], expected)
    error = max(_error(actual[each], expected(each)) for each in wrong)
    load = next((write for write in reversed(setup.history(name)) if setup.is_load(write)), None)
    places = load.places if load else ()
    finding = Finding(
        "weights-differ",
        "error",
        "init",
        f"Both sides load {counted(len(wrong), 'tensor')}, but end up with different values.",
        fix=fix,
        confirmed=True,
        port=tuple(wrong),
        where=(*(load.source[:1] if load else ()), *(argument_lines(places[0]) if places else ()), *places),
        port_does=f"{name} {what}",
        error=error if math.isfinite(error) else None,
    )
    return edits.offering(finding, edits.wrapped([(load.source, f"$it{mend}")] if load and mend else []))


def _diagnose(
    wanted: torch.Tensor, found: torch.Tensor, same_shape: list[str], expected: Expected
) -> tuple[str, str, str]:
    """What is wrong, the fix, and the method call that it names, if it does."""
    export = "`portproof export` writes the reference's weights as this model's state_dict."
    for other in same_shape:
        if _agree(expected(other), found):
            return (
                f"holds the values of {other}",
                f"Pair the checkpoint's keys by name, not by their order. {export}",
                "",
            )
    if not _agree(wanted.flatten().sort().values, found.flatten().sort().values):
        factor = float((wanted * found).sum() / (wanted * wanted).sum())
        if _agree(wanted * factor, found):
            return f"is {factor:.4g} times the reference's", f"Load it unscaled. {export}", f".div({factor:.7g})"
        return (
            "holds other numbers",
            f"Check that both sides read the same file, and the same entry of it. {export}",
            "",
        )
    axes = range(found.ndim)
    for order in itertools.permutations(axes):
        if found.permute(order).shape == wanted.shape and _agree(wanted, found.permute(order)):
            return (
                "has its axes in another order",
                f"Apply `.permute{order}` to what is loaded now. {export}",
                f".permute{order}",
            )
    for flipped in (chosen for count in (1, 2) for chosen in itertools.combinations(axes, count)):
        if _agree(wanted, found.flip(flipped)):
            return (
                f"is reversed along axes {flipped}",
                f"Apply `.flip({flipped})` to what is loaded now. {export}",
                f".flip({flipped})",
            )
    advice = "Move axes with permute, not reshape; a dense layer after a flatten also needs its columns reordered."
    return "holds the right numbers in another order", f"{advice} {export}", ""
