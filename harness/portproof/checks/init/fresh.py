"""Weights that should start fresh and don't: copies of one random sample, and memory that nothing wrote."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

import torch

from portproof.checks.init import edits
from portproof.checks.init.setup import Setup, layers_of
from portproof.observe.events.lines import first_unshared
from portproof.observe.events.tensors import storage_of, unwatched
from portproof.observe.events.writes import Provenance
from portproof.report.finding import Finding
from portproof.report.text import counted

_ELEMENTS = 64


def fingerprint(tensor: torch.Tensor) -> Hashable | None:
    """Equal for two copies of one random sample, however the copy was made. None for a constant."""
    with unwatched():
        if tensor.layout != torch.strided or tensor.is_meta:
            return None
        values = tensor.detach().reshape(-1)
        sample = tuple(values[:: max(1, len(values) // _ELEMENTS)].tolist())
        return (tuple(tensor.shape), sample) if len(set(sample)) > 1 else None


def clones(setup: Setup, fingerprints: Mapping[str, Hashable | None]) -> list[tuple[str, ...]]:
    """Groups of separate parameters that start from the same random values."""
    groups: dict[Hashable, dict[int, str]] = defaultdict(dict)
    for name, mark in fingerprints.items():
        tensor = setup.tensors[name]
        if mark is not None and setup.log.origin(tensor) not in (
            Provenance.EMPTY,
            Provenance.CONSTANT,
            Provenance.FILE,
        ):
            groups[mark].setdefault(id(storage_of(tensor)), name)
    return [tuple(group.values()) for group in groups.values() if len(group) > 1]


def init_cloned(setup: Setup, groups: list[tuple[str, ...]]) -> Finding:
    names = tuple(name for group in groups for name in group)
    first, second = (setup.history(name)[-1:] for name in groups[0][:2])
    places = second[0].places if second else ()
    copied = bool(second) and second[0].action in ("copy.deepcopy", "clone", "copy_", "load_state_dict")
    finding = Finding(
        "init-cloned",
        "error",
        "init",
        f"{counted(len(names), 'tensor')} in {counted(len(layers_of(names)), 'layer')} start as copies of one another, "
        "not from random samples of their own.",
        fix="Construct each layer separately, or initialise every copy again (nn.TransformerEncoder copies its layer)."
        if copied
        else "Seed the generator once, before the model is built, and initialise each layer separately.",
        confirmed=True,
        port=names,
        where=(*places[:1], *(first_unshared(places, first[0].places) if first else ()), *places[1:]),
        port_does=f"{groups[0][1]} equals {groups[0][0]}",
    )
    return edits.offering(finding, edits.own_samples(places) if copied else ())


def uninitialised(setup: Setup, call_for: Callable[[str], str] | None = None) -> list[Finding]:
    """`call_for` gives the call that initialises a tensor as the reference does, with {} for the tensor."""
    names = tuple(
        name
        for name, tensor in setup.tensors.items()
        if setup.is_parameter(name) and tensor.numel() and setup.log.origin(tensor) == Provenance.EMPTY
    )
    if not names:
        return []
    finding = Finding(
        "uninitialised",
        "error",
        "init",
        f"Nothing writes to {counted(len(names), 'parameter')}: the values are whatever the memory held before.",
        fix="Fill it with one of nn.init's functions, or make it with torch.zeros or torch.randn.",
        confirmed=True,
        port=names,
        where=setup.history(names[0])[-1].places,
    )
    made = {setup.history(name)[0].places[:1]: call_for(name).format("$it") for name in names} if call_for else {}
    return [edits.offering(finding, edits.wrapped(made.items()))]
