"""Pretrained weights that were lost: overwritten after the load, or never landed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

from portproof.checks.init import edits
from portproof.checks.init.setup import Setup, layers_of
from portproof.ir.place import Place
from portproof.observe.events.build import LoadedTensor, StateLoad
from portproof.observe.events.lines import argument_lines, first_unshared
from portproof.observe.events.writes import Write
from portproof.report.finding import Finding
from portproof.report.text import counted, some_of


@dataclass(frozen=True)
class Overwrite:
    """Tensors that one line initialised after they had been loaded."""

    names: tuple[str, ...]
    load: Write
    initialiser: Write
    tensors: tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Skip:
    """Tensors that a load left as they were."""

    names: tuple[str, ...]
    where: tuple[Place, ...]
    offered: dict[str, str]  # tensor -> the checkpoint's key that was evidently meant for it
    nothing_landed: bool
    load: StateLoad | None = None


def overwrites(setup: Setup, among: Collection[str]) -> list[Overwrite]:
    groups: dict[tuple[Place, ...], list[tuple[str, Write, Write]]] = defaultdict(list)
    for name in among:
        history = setup.history(name)
        loads = [index for index, write in enumerate(history) if setup.is_load(write)]
        if loads and loads[-1] < len(history) - 1:
            load = next((history[index] for index in reversed(loads) if history[index].replaces), history[loads[0]])
            initialiser = history[loads[-1] + 1]
            groups[first_unshared(initialiser.places, load.places)].append((name, load, initialiser))
    found = [(tuple(name for name, _, _ in group), *group[0][1:]) for group in groups.values()]
    return [Overwrite(*each, tuple(setup.tensors[name] for name in each[0])) for each in found]


def is_new_head(setup: Setup, overwrite: Overwrite) -> bool:
    """With no reference to ask: a head, and an initialiser that was aimed at it rather than swept over the model."""
    swept = overwrite.initialiser.swept() if overwrite.initialiser.swept else None
    reached = {id(parameter) for parameter in swept.parameters()} if swept is not None else set()
    aimed = not any(id(tensor) in reached and setup.is_loaded(name) for name, tensor in setup.tensors.items())
    layers = set(layers_of(overwrite.names))
    side_by_side = not any(later in layers for layer in layers for later in setup.feeds.get(layer, ()))
    return setup.are_heads(overwrite.names) and (aimed or side_by_side)


def init_after_load(lost: list[Overwrite]) -> Finding:
    names = tuple(name for overwrite in lost for name in overwrite.names)
    load, initialiser = lost[0].load, lost[0].initialiser
    finding = Finding(
        "init-after-load",
        "error",
        "init",
        f"An initialiser runs after the weights are loaded, and overwrites {counted(len(names), 'loaded tensor')}.",
        fix="Initialise first and load last, or apply the initialiser only to the layers that are new.",
        confirmed=True,
        port=names,
        where=(
            *first_unshared(initialiser.places, load.places),
            *first_unshared(load.places, initialiser.places),
            *(place for overwrite in lost for place in overwrite.initialiser.places[:1]),
            *load.places[:1],
        ),
        port_does=f"{load.action}, then {initialiser.action}",
    )
    each = (edits.load_last(overwrite.load, overwrite.initialiser, overwrite.tensors) for overwrite in lost)
    return edits.offering(finding, ([edit for part in parts for edit in part] for parts in zip(*each, strict=False)))


def skips(setup: Setup) -> Iterator[Skip]:
    """What each load passed over, of the tensors that no load ever reached."""
    waiting = {id(t): name for name, t in setup.tensors.items() if not any(map(setup.is_load, setup.history(name)))}
    unread = [
        (checkpoint, [entry for entry in checkpoint.entries if entry.memory and not entry.memory.read])
        for checkpoint in setup.log.checkpoints
    ]
    for load in setup.log.state_loads:
        state = load.module.state_dict(keep_vars=True)
        missed = {key: waiting.pop(id(state[key])) for key in load.missed if id(state.get(key)) in waiting}
        if missed:
            yield _skipped_by(setup, load, missed, [entry for _, entries in unread for entry in entries])
    # A loop that copies the tensors whose names it finds calls no load_state_dict.
    anything_loaded = any(map(setup.is_loaded, setup.tensors))
    for checkpoint, entries in unread:
        offered = _namesakes(setup, {name: name for name in waiting.values()}, entries)
        untouched = len(entries) == len(checkpoint.entries)
        if offered and (anything_loaded or untouched) and not setup.log.state_loads:
            yield Skip(tuple(offered), checkpoint.places, offered, untouched)


def _skipped_by(setup: Setup, load: StateLoad, missed: dict[str, str], unread: list[LoadedTensor]) -> Skip:
    offered = _namesakes(setup, missed, [*load.unexpected, *unread])
    taken = set(offered.values())
    spare: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for entry in (entry for entry in reversed(load.unexpected) if entry.key not in taken):
        spare[entry.shape].append(entry.key)
    for name in missed.values():
        # A renamed key can be told only by its shape.
        if name not in offered and (keys := spare[tuple(setup.tensors[name].shape)]):
            offered[name] = keys.pop()
    where = (*load.places[:1], *(argument_lines(load.places[0]) if load.places else ()), *load.places[1:])
    return Skip(tuple(missed.values()), where, offered, load.landed == 0, load)


def _namesakes(setup: Setup, names: Mapping[str, str], entries: list[LoadedTensor]) -> dict[str, str]:
    """`names` has the tensor for each key. For each tensor, the entry of its shape whose key differs by a prefix."""
    whole = {(entry.key, entry.shape): entry.key for entry in entries}
    longer = {(ending, entry.shape): entry.key for entry in reversed(entries) for ending in _endings(entry.key)}
    found = {}
    for key, name in names.items():
        shape = tuple(setup.tensors[name].shape)
        options = [whole.get((key, shape)), longer.get((key, shape)), *(whole.get((e, shape)) for e in _endings(key))]
        if namesake := next(filter(None, options), None):
            found[name] = namesake
    return found


def _endings(key: str) -> list[str]:
    """What is left without a prefix. A bare "weight" would fit any layer."""
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts) - 1)]


def evidently_skipped(setup: Setup, skip: Skip) -> tuple[str, ...]:
    """With no reference to ask: those of its tensors that can't have been left out on purpose."""
    if skip.nothing_landed:
        return tuple(skip.offered) or skip.names
    if not any(map(setup.is_parameter, skip.offered)) and not any("running_" in name for name in skip.offered):
        return ()
    return () if setup.are_heads(skip.offered) else tuple(skip.offered)


def load_skipped(skip: Skip, names: tuple[str, ...]) -> Finding:
    example = next((name for name in names if name in skip.offered), None)
    outcome = "The load fills nothing" if skip.nothing_landed else "The load passes over some weights"
    finding = Finding(
        "load-skipped",
        "error",
        "init",
        f"{outcome}: {counted(len(names), 'tensor')} that it should fill {'keeps' if len(names) == 1 else 'keep'} "
        "the initial values.",
        fix="Rename the checkpoint's keys to the model's, and load with strict=True so that a stray key raises.",
        confirmed=True,
        port=names,
        where=skip.where,
        port_does=f"the checkpoint's key is {skip.offered[example]}" if example else f"no key for {some_of(names)}",
    )
    if (load := skip.load) is None:
        return finding
    wanted = [key for key in load.missed if any(name == key or name.endswith(f".{key}") for name in names)]
    spare = [entry.key for entry in load.unexpected]
    return edits.offering(finding, edits.renamed_keys(load.places, wanted or load.missed, spare))
