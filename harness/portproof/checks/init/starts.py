"""The `init-distribution` finding: one for each kind of layer, with code that mends it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from portproof.checks.init.distribution import Draw, histograms
from portproof.checks.init.initialisers import described
from portproof.checks.init.setup import Setup, layers_of
from portproof.checks.init.spelling import spelt
from portproof.observe.events.writes import DEFAULT_INITIALISER
from portproof.observe.record.program import Program
from portproof.report.finding import Finding
from portproof.report.text import counted

_GROUPS, _LAYERS = 3, 4  # that a fix spells out


@dataclass(frozen=True)
class Example:
    name: str
    reference: Draw
    port: Draw


@dataclass
class Kind:
    """The layers of one class. A role is a tensor's name within its layer."""

    layers: dict[str, nn.Module] = field(default_factory=dict)  # all of them, by path
    wrong: list[str] = field(default_factory=list)  # tensors
    # By layer and role, for every tensor that the reference draws: the call that does the same, to `layer`.
    calls: dict[str, dict[str, str]] = field(default_factory=dict)
    examples: dict[str, Example] = field(default_factory=dict)  # by role, the largest that is wrong


def other_start(kind: Kind, port: Program, setup: Setup, pictures: bool) -> Finding:
    examples = list(kind.examples.items())[:2]
    first, count = examples[0][1], len(kind.wrong)
    initialised = [write for write in setup.history(first.name)[-1:] if write.action != DEFAULT_INITIALISER]
    layers = counted(len(layers_of(kind.wrong)), f"{_class_of(kind).__name__} layer")

    def does(side: str) -> str:
        return "; ".join(
            f"{role}: {described(getattr(each, side), tuple(setup.tensors[each.name].shape))}"
            for role, each in examples
        )

    return Finding(
        "init-distribution",
        "warning",
        "init",
        f"{counted(count, 'tensor')} in {layers} {'starts' if count == 1 else 'start'} "
        "from another distribution than the reference's.",
        fix="\n".join(["Initialise as the reference does, before any loading:", *_code(kind, port.model)]),
        confirmed=True,
        port=tuple(kind.wrong),
        where=initialised[0].places if initialised else port.constructed(first.name),
        port_does=does("port"),
        reference_does=does("reference"),
        evidence={"histograms": histograms(first.reference, first.port)} if pictures else {},
    )


def _class_of(kind: Kind) -> type:
    return type(next(iter(kind.layers.values())))


def _code(kind: Kind, model: nn.Module) -> list[str]:
    """A layer gets every call, since a tensor too small to show a difference most likely has one too."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for path in dict.fromkeys(name.rpartition(".")[0] for name in kind.wrong):
        groups.setdefault(tuple(kind.calls[path].values()), []).append(path)
    if sum(map(len, groups.values())) > 2 and (sweep := _sweep(kind)):
        return sweep
    lines = [line for calls, paths in list(groups.items())[:_GROUPS] for line in _for_layers(model, paths, calls)]
    rest = sum(len(paths) for paths in list(groups.values())[_GROUPS:])
    return lines + [f"# {counted(rest, 'more layer')}: run again for the next calls"] * bool(rest)


def _for_layers(model: nn.Module, paths: Sequence[str], calls: Sequence[str]) -> list[str]:
    if len(paths) == 1:
        return [call.replace("layer.", spelt(model, paths[0]) + ".") for call in calls]
    more = f"  # and {len(paths) - _LAYERS} more; --verbose lists them" * (len(paths) > _LAYERS)
    layers = ", ".join(spelt(model, path) for path in paths[:_LAYERS])
    return [f"for layer in ({layers}):{more}", *(f"    {call}" for call in calls)]


def _sweep(kind: Kind) -> list[str]:
    """A loop over the whole model, if every layer of the class needs the same."""
    wanted: Mapping[str, str] = {role: call for calls in kind.calls.values() for role, call in calls.items()}
    optional = set()
    for path, layer in kind.layers.items():
        absent = {role for role in wanted if getattr(layer, role, "") is None}
        if kind.calls.get(path, {}) != {role: call for role, call in wanted.items() if role not in absent}:
            return []
        optional |= absent
    name = _class_of(kind).__name__
    name = f"nn.{name}" if getattr(nn, name, None) is _class_of(kind) else name
    body = [f"if layer.{role} is not None: " * (role in optional) + call for role, call in wanted.items()]
    return ["for layer in model.modules():", f"    if type(layer) is {name}:", *(f"        {line}" for line in body)]
