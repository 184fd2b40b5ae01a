"""Edits of the port's source that may mend its set-up. Each function gives alternatives, the likeliest first."""

from __future__ import annotations

import ast
import json
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import nn

from portproof.ir.place import Place
from portproof.observe.events.lines import first_unshared
from portproof.observe.events.writes import Write
from portproof.observe.spelling import spelt
from portproof.report.finding import Finding
from portproof.source import reading
from portproof.source.edits import Define, Edit, Move, Remove, Replace, SetArgument

Alternatives = Iterable[Sequence[Edit]]
_REINITIALISED = '''
def reinitialised(module):
    """Start each copy of a layer from values of its own, with Keras's initialisers."""
    for name, weight in module.named_parameters():
        if weight.dim() > 1 or "bias" in name:
            (nn.init.xavier_uniform_ if weight.dim() > 1 else nn.init.zeros_)(weight)
    return module
'''


def offering(finding: Finding, alternatives: Alternatives) -> Finding:
    for edits in alternatives:
        finding = finding.proposing(*edits)
    return finding


def own_call(places: Iterable[Place]) -> Place | None:
    """The innermost expression of the user's on a stack."""
    return next((place for place in places if place.span and not place.library), None)


def _whole_statement(place: Place, other: Place) -> Place:
    """The largest statement that holds one place and not the other, such as a loop."""
    file = reading.read(place.file)
    holders = [each for each in file.around(file.at(place) or file.tree) if isinstance(each, ast.stmt)]
    apart = [each for each in holders if not each.lineno <= other.line <= (each.end_lineno or 0)]
    return Place(place.file, apart[-1].lineno) if apart else place


def load_last(load: Write, initialiser: Write, lost: Collection[torch.Tensor]) -> Iterator[list[Edit]]:
    for first in first_unshared(load.places, initialiser.places):
        for second in first_unshared(initialiser.places, load.places):
            if first.file == second.file and first.line != second.line:
                loading, initialising = _whole_statement(first, second), _whole_statement(second, first)
                yield [Move(initialising, loading)]
                yield [Move(loading, initialising, after=True)]
    # A load inside a constructor can't be put last, so the initialiser is aimed at the other parts.
    swept = initialiser.swept() if initialiser.swept else None
    calls = (place for place in initialiser.places if place.span and reading.called(reading.syntax(place)) == "apply")
    if swept is not None and (at := next(calls, None)):
        parts = ", ".join(spelt(swept, path, "$receiver") for path in _without(swept, "", {id(each) for each in lost}))
        if isinstance(reading.syntax(Place(at.file, at.line)), ast.Expr):
            yield [Replace(at, f"nn.ModuleList([{parts}]).apply($args)")]


def _without(module: nn.Module, path: str, lost: set[int]) -> Iterator[str]:
    """The largest parts that have weights, and none of those."""
    held = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    if held & lost:
        for name, child in module.named_children():
            yield from _without(child, f"{path}.{name}", lost)
    elif held:
        yield path


def renamed_keys(places: Sequence[Place], missed: Collection[str], spare: Collection[str]) -> Iterator[list[Edit]]:
    """One change of every key that gives the module all those that it missed."""
    at = own_call(places)
    given = at and reading.argument(reading.syntax(at), "state_dict", 0)
    if not at or not given or reading.called(reading.syntax(at)) != "load_state_dict":
        return
    for old, new in dict.fromkeys(_unlike_parts(key, next(iter(missed))) for key in spare):
        text = json.dumps(old, ensure_ascii=False), json.dumps(new, ensure_ascii=False)
        options = {
            f"{text[1]} + key": {new + key for key in spare if not old},
            f"key.removeprefix({text[0]})": {key.removeprefix(old) for key in spare if not new},
            f"key.replace({text[0]}, {text[1]})": {key.replace(old, new) for key in spare if old},
        }
        for code in [code for code, keys in options.items() if keys.issuperset(missed) and "$" not in code][:1]:
            renaming = Replace(reading.read(at.file).place(given), f"{{{code}: value for key, value in $it.items()}}")
            yield [renaming, SetArgument(at, "strict", None, 1)]
            yield [renaming]


def _unlike_parts(key: str, wanted: str) -> tuple[str, str]:
    if key.endswith(wanted) or wanted.endswith(key):
        return key.removesuffix(wanted) * (len(key) > len(wanted)), wanted.removesuffix(key) * (len(wanted) > len(key))
    old, new = key.split("."), wanted.split(".")
    for end in (-1, 0):
        while len(old) > 1 < len(new) and old[end] == new[end]:
            del old[end], new[end]
    return ".".join(old), ".".join(new)


def own_samples(copying: Sequence[Place]) -> Iterator[list[Edit]]:
    if not (at := own_call(copying)):
        return
    file = reading.read(at.file)
    copied = reading.argument(file.at(at), "x", 0) if reading.called(file.at(at)) == "deepcopy" else None
    scope = ast.walk(file.function(copied) or file.tree) if copied else ()
    for each in scope:
        if isinstance(each, ast.Assign) and copied and ast.unparse(each.targets[0]) == ast.unparse(copied):
            constructing = Replace(at, file.code(each.value), verbatim=True)
            yield [constructing, Remove(Place(at.file, each.lineno))]
            yield [constructing]
    yield [Define(at, _REINITIALISED), Replace(at, "reinitialised($it)")]


def wrapped(codes: Iterable[tuple[Sequence[Place], str]]) -> Iterator[list[Edit]]:
    """For each stack, the user's call on it inside some code, which has `$it` for the call."""
    yield [Replace(at, code) for places, code in codes if (at := own_call(places))]
