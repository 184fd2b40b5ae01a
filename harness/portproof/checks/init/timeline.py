"""The loads and initialisations of a set-up, in order."""

from __future__ import annotations

from itertools import groupby

from portproof.checks.init.setup import Setup
from portproof.ir.place import Place
from portproof.observe.events.lines import first_unshared
from portproof.observe.events.writes import Provenance, Write
from portproof.report.finding import LoadEvent


def timeline(setup: Setup) -> list[LoadEvent]:
    """One event for each line of the function that does the set-up, however many layers that line reaches."""
    writes = sorted(
        (
            (write, name)
            for name in setup.tensors
            for write in setup.history(name)
            if write.origin != Provenance.EMPTY and (write.replaces or write.action == "copy.deepcopy")
        ),
        key=lambda item: item[0].serial,
    )
    if not writes:
        return []
    first, last = writes[0][0].places, writes[-1][0].places

    def phase(item: tuple[Write, str]) -> tuple[tuple[Place, ...], bool]:
        write = item[0]
        lines = [*first_unshared(write.places, first), *first_unshared(write.places, last)]
        return tuple(sorted(lines, key=write.places.index)[-1:]), setup.is_load(write)

    events = []
    for (line, is_load), items in groupby(writes, key=phase):
        group = list(items)
        actions = ", ".join(list(dict.fromkeys(write.action for write, _ in group))[:4])
        names = tuple(dict.fromkeys(name for _, name in group))
        where = tuple(dict.fromkeys((*line, *group[0][0].places[:1])))
        events.append(LoadEvent(f"{'load' if is_load else 'initialise'} ({actions})", names, where))
    return events
