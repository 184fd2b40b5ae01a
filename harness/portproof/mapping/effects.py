"""Things are judged by their effect: a fix counts only if the port's results are further off without it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from portproof.ir.replay import Patches, Replay, ReplayError
from portproof.mapping.alignment import Alignment, Leaves
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.matching import ROUNDING
from portproof.mapping.probe import Probe

# A bias before a norm, a factor that moves past a layer, an order that is changed and changed back.
MAY_CANCEL = frozenset({"bias", "scale", "activation", "layout", "layer-order", "wiring", "unexplained"})
_TRIALS = 8  # each runs the whole port


def free_run(alignment: Alignment, on: Probe, with_fixes: bool) -> Replay:
    """The port from its inputs, with nothing taken from the reference on the way."""
    return Replay(Leaves(alignment, on), alignment.patches if with_fixes else None)


def drop_what_cancels(alignment: Alignment, on: Probe) -> list[Diagnosis]:
    """Withdraw the diagnoses that mend nothing, and return them.

    A difference that would cancel later is blamed if a real fault comes first and keeps it from cancelling.
    """
    if not alignment.diagnoses or alignment.unexamined or not alignment.goals:
        return []
    dropped: list[Diagnosis] = []
    for suspects in itertools.islice(_suspects(alignment.diagnoses[:]), _TRIALS):
        if any(each in dropped for each in suspects):
            continue
        kept = [each for each in alignment.diagnoses if each not in suspects]
        # A later edit of the same node builds on the earlier one, so neither can be taken out alone.
        edited = {node for each in suspects for node in each.patches}
        if any(not edited.isdisjoint(each.patches) for each in kept):
            continue
        patches = {node: edit for node, edit in alignment.patches.items() if kept and node not in edited}
        error = _error(alignment, on, patches)
        if error <= 10 * ROUNDING and error <= 3 * _error(alignment, on, alignment.patches) + 2e-7:
            dropped += suspects
            alignment.diagnoses[:] = kept
            for node in alignment.patches.keys() - patches.keys():
                del alignment.patches[node]
    return dropped


def _suspects(diagnoses: list[Diagnosis]) -> Iterator[list[Diagnosis]]:
    """All of them; then each mistake that may cancel, alone and with the next."""
    yield diagnoses
    mistakes: dict[tuple[str, str], list[Diagnosis]] = {}
    for each in diagnoses:
        if each.cause in MAY_CANCEL:
            mistakes.setdefault((each.cause, each.group), []).append(each)
    groups = list(mistakes.values())
    for suspects in (*groups, *(first + second for first, second in itertools.pairwise(groups))):
        if len(suspects) < len(diagnoses):
            yield suspects


def _error(alignment: Alignment, on: Probe, patches: Patches) -> float:
    replay = Replay(Leaves(alignment, on), patches)
    try:
        return max(goal.error(replay.value(goal.end), on.value(goal.reference)) for goal in alignment.goals)
    except ReplayError:
        return float("inf")
