"""The `init-distribution` finding: one for each class of layer, with code that mends it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from portproof.checks.init import edits
from portproof.checks.init.distribution import StartingValues, gap, histograms
from portproof.checks.init.initialisers import described, matching_call, result_of
from portproof.checks.init.setup import Setup, layers_of
from portproof.observe.events.writes import DEFAULT_INITIALISER
from portproof.observe.record.program import Program
from portproof.observe.spelling import spelt
from portproof.report.finding import Finding
from portproof.report.text import counted
from portproof.source.models import once_built

_GROUPS, _LAYERS = 3, 4  # that a fix spells out
Calls = Mapping[str, Mapping[str, str]]  # by a layer's path and a tensor's name in it: the call that initialises it


@dataclass(frozen=True)
class Start:
    """How one of the port's tensors starts on each side."""

    name: str
    reference: StartingValues
    port: StartingValues
    agrees: bool

    @property
    def path(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def role(self) -> str:
        return self.name.rpartition(".")[2]


def other_starts(starts: Sequence[Start], port: Program, setup: Setup, pictures: bool) -> Iterator[Finding]:
    modules = dict(port.model.named_modules())
    for kind in dict.fromkeys(type(modules[start.path]) for start in starts if not start.agrees):
        layers = {path: module for path, module in modules.items() if type(module) is kind}
        yield _finding([start for start in starts if start.path in layers], layers, port, setup, pictures)


def _finding(
    starts: Sequence[Start], layers: Mapping[str, nn.Module], port: Program, setup: Setup, pictures: bool
) -> Finding:
    shapes = {start.name: tuple(setup.tensors[start.name].shape) for start in starts}
    wrong = [start for start in starts if not start.agrees]
    calls: dict[str, dict[str, str]] = {}
    for start in starts:
        if not start.agrees or setup.is_parameter(start.name):
            calls.setdefault(start.path, {})[start.role] = matching_call(start.reference, shapes[start.name])
    roles = list(dict.fromkeys(start.role for start in wrong))[:2]
    examples = [max((s for s in wrong if s.role == role), key=lambda s: len(s.port.values)) for role in roles]
    first, names = examples[0], tuple(start.name for start in wrong)
    initialised = [write for write in setup.history(first.name)[-1:] if write.action != DEFAULT_INITIALISER]
    kind = counted(len(layers_of(names)), f"{type(layers[first.path]).__name__} layer")

    def is_mended(start: Start) -> bool:
        return gap(start.reference, result_of(calls[start.path][start.role], shapes[start.name]), False) <= 1

    def does(side: str) -> str:
        return "; ".join(f"{each.role}: {described(getattr(each, side), shapes[each.name])}" for each in examples)

    code = _code(list(dict.fromkeys(start.path for start in wrong)), calls, layers, port.model)
    finding = Finding(
        "init-distribution",
        "warning",
        "init",
        f"{counted(len(names), 'tensor')} in {kind} {'starts' if len(names) == 1 else 'start'} "
        "from another distribution than the reference's.",
        fix="\n".join(["Initialise as the reference does, before any loading:", *code]),
        confirmed=all(map(is_mended, examples)),
        port=names,
        where=initialised[0].places if initialised else port.constructed(first.name),
        port_does=does("port"),
        reference_does=does("reference"),
        evidence={"histograms": histograms(first.reference, first.port)} if pictures else {},
    )
    written = {write.places[:1]: start for start in wrong for write in setup.history(start.name)[-1:] if initialised}
    in_place = edits.wrapped((places, calls[each.path][each.role].format("$0")) for places, each in written.items())
    afterwards = once_built(port.constructed(first.name), re.sub(r"\bmodel(?=[.\[,)])", "{model}", "\n".join(code)))
    return edits.offering(finding, [*in_place, afterwards])


def _code(wrong: Sequence[str], calls: Calls, layers: Mapping[str, nn.Module], model: nn.Module) -> list[str]:
    """A layer gets every call, since a tensor too small to show a difference most likely has one too."""
    if len(wrong) > 2 and (loop := _for_every_layer(calls, layers)):
        return loop
    groups: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for path in wrong:
        groups.setdefault(tuple(calls[path].items()), []).append(path)
    lines = []
    for group, paths in list(groups.items())[:_GROUPS]:
        if len(paths) == 1:
            lines += [call.format(spelt(model, f"{paths[0]}.{role}")) for role, call in group]
        else:
            more = f"  # and {len(paths) - _LAYERS} more; --verbose lists them" * (len(paths) > _LAYERS)
            lines.append(f"for layer in ({', '.join(spelt(model, path) for path in paths[:_LAYERS])}):{more}")
            lines += ["    " + call.format(spelt(layers[paths[0]], role, "layer")) for role, call in group]
    rest = sum(len(paths) for paths in list(groups.values())[_GROUPS:])
    return lines + [f"# {counted(rest, 'more layer')}: run again for the next calls"] * bool(rest)


def _for_every_layer(calls: Calls, layers: Mapping[str, nn.Module]) -> list[str]:
    """A loop over the whole model, if every layer of the class needs the same."""
    wanted = {role: call for each in calls.values() for role, call in each.items()}
    optional = set()
    for path, layer in layers.items():
        absent = {role for role in wanted if getattr(layer, role, "") is None}
        if calls.get(path, {}) != {role: call for role, call in wanted.items() if role not in absent}:
            return []
        optional |= absent
    name = type(layer).__name__
    name = f"nn.{name}" if getattr(nn, name, None) is type(layer) else name
    tensors = {role: spelt(layer, role, "layer") for role in wanted}
    body = [
        f"if {code} is not None: " * (role in optional) + wanted[role].format(code) for role, code in tensors.items()
    ]
    return ["for layer in model.modules():", f"    if type(layer) is {name}:", *(f"        {line}" for line in body)]
