"""State that outlives a call: which attribute keeps it, and whether the reference does the same."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from portproof.checks.state import clearing
from portproof.errors import UserError
from portproof.ir.place import Place
from portproof.observe import slots
from portproof.observe.calls import Outputs, Runner, distance
from portproof.observe.slots import ABSENT, Attribute, Snapshot
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof.source.edits import Replace
from portproof.source.reading import read
from portproof_shared.behaviour import NOISE, Arrays, differ, other_batch

MAX_TRIALS = 8


def unwanted_state(runner: Runner, batch: Arrays, first: Outputs, paired: Container[str]) -> list[Finding]:
    """For a port whose reference is stateless. `first` is its output for `batch` on a first call, and `paired` has the
    port's weights that stand for the reference's."""
    with runner.leaving_no_trace() as start:
        runner.forward(other_batch(batch))
        used = runner.snapshot()
        runner.program.reset()
        cleared = runner.snapshot()

        def second_call(restored: list[Attribute]) -> Outputs:
            runner.rewind(cleared)
            slots.restore(restored, start)
            try:
                return runner.forward(batch)
            except UserError:  # kept state of the wrong shape
                return {}

        second = second_call([])
        if not differ(first, second):
            return []
        kept = slots.changed(start, cleared)
        repaired = second_call(kept)
        if differ(first, repaired):
            return [_hidden_state(runner, distance(first, second))]
        # Counters and logs change too; a culprit is one that must be put back for the output to come back.
        groups: dict[tuple[type, str], list[Attribute]] = {}
        for slot in kept:
            groups.setdefault((slot.holder, slot.name), []).append(slot)
        culprits = kept
        for group in list(groups.values())[:MAX_TRIALS] if len(groups) > 1 else []:
            without = [slot for slot in culprits if slot not in group]
            culprits = culprits if differ(first, second_call(without)) else without
    cleared_differently = set(slots.changed(used, cleared))
    mismatched = [slot for slot in culprits if slot in cleared_differently and _is_setting(cleared.get(slot))]
    forgotten = [slot for slot in culprits if slot not in mismatched]
    errors = distance(first, second), distance(first, repaired)
    if all(f"{slot.module}.{slot.name}".lstrip(".") in paired for slot in culprits):
        return [_written_in_evaluation(runner, culprits, errors[0])]
    found = [_two_starts(runner, mismatched, start, cleared, errors)] if mismatched else []
    return found + ([_forgotten(runner, forgotten, start, errors)] if forgotten else [])


def _is_setting(value: object) -> bool:
    return slots.shown(value) != "other values"


def _named(culprits: list[Attribute]) -> str:
    names = dict.fromkeys(f"the {slot.kind} `{slot.name}`" for slot in culprits)
    modules = list(dict.fromkeys(slot.module for slot in culprits if slot.module))
    return " and ".join(names) + (f" of {some_of(modules)}" if modules else "")


def _finding(
    runner: Runner,
    culprits: list[Attribute],
    message: str,
    fix: str,
    order: str,
    errors: tuple[float | None, float | None],
) -> Finding:
    """`order` ranks the lines that write to the slots: "i" for set-up, "r" for resetting, "f" for the rest."""
    functions = runner.program.functions

    def role(function: str) -> str:
        return "i" if function in ("", "__init__", "build") else "r" if re.search("reset|clear|init", function) else "f"

    distinct = {(slot.holder, slot.name): slot for slot in culprits}.values()
    writes = [write for slot in distinct for write in slots.assignments(slot, functions.place("build").file)]
    ranked = [[place for function, place in writes if role(function) == wanted] for wanted in order]
    # The last write of a forward is the one that stays.
    leading = [places[-1 if wanted == "f" else 0] for wanted, places in zip(order, ranked, strict=True) if places]
    around: list[Place] = [functions.place("reset")] if functions.has("reset") else []
    around += runner.program.constructed(culprits[0].module)[:1]
    return Finding(
        "state-not-reset",
        "error",
        "state",
        message,
        fix,
        confirmed=True,
        port=tuple(dict.fromkeys(slot.module or slot.name for slot in culprits)),
        where=tuple(dict.fromkeys([*leading, *around, *itertools.chain(*ranked)]))[:5],
        error=errors[0],
        error_after_fix=errors[1],
    )


def _forgotten(
    runner: Runner, culprits: list[Attribute], start: Snapshot, errors: tuple[float | None, float | None]
) -> Finding:
    names = ", ".join(dict.fromkeys(f"`{slot.name}`" for slot in culprits))
    kept = f"The output depends on earlier calls, through {_named(culprits)}"
    if runner.program.functions.has("reset"):
        found = _finding(
            runner, culprits, f"{kept}, which reset() leaves.", f"Clear {names} in reset().", "fri", errors
        )
    else:
        is_spikingjelly = any(cls.__module__.startswith("spikingjelly") for cls in culprits[0].holder.__mro__)
        how = "calls `functional.reset_net(model)`" if is_spikingjelly else "does"
        fix = f"Clear {names} at the start of each forward, or define reset(model) so that it {how}."
        found = _finding(runner, culprits, f"{kept}; the reference's does not.", fix, "fir", errors)
    return replace(found, candidates=tuple(clearing.candidates(runner.program.functions, culprits, start)))


def _written_in_evaluation(runner: Runner, culprits: list[Attribute], error: float | None) -> Finding:
    """A codebook, say. Clearing it would lose what it has learnt."""
    message = f"In evaluation mode the port changes {_named(culprits)}; the reference does not."
    found = _finding(runner, culprits, message, "Update it only if self.training.", "fir", (error, None))
    file = read(found.where[0].file)
    around = file.around(node) if (node := file.at(found.where[0])) else ()
    tests = [file.place(each.test) for each in around if isinstance(each, ast.If)][:1]
    found = replace(found, cause="mode", where=(*tests, *found.where))
    for code in ("self.training", "self.training and $it"):
        found = found.proposing(*(Replace(test, code) for test in tests))
    return found


def _two_starts(
    runner: Runner,
    culprits: list[Attribute],
    start: Snapshot,
    cleared: Snapshot,
    errors: tuple[float | None, float | None],
) -> Finding:
    first, later = (slots.shown(state.get(culprits[0], ABSENT)) for state in (start, cleared))
    message = (
        f"The first sample is not treated as later ones are: {_named(culprits)} is {first} as built, "
        f"but {later} after a reset."
    )
    found = _finding(
        runner, culprits, message, "Set the same value in the constructor and in the reset.", "irf", errors
    )
    for place, value in zip(found.where, (later, first), strict=False):
        found = found.proposing(Replace(place, value))
    return found


def _hidden_state(runner: Runner, error: float | None) -> Finding:
    return Finding(
        "state-not-reset",
        "error",
        "state",
        "The same input gives another output on a later call, and no attribute or buffer of a module accounts for it.",
        "Look for a class attribute, a closure, a parameter that forward writes to, or a generator of its own.",
        where=(runner.program.functions.place("build"),),
        error=error,
    )


def shared_state(runner: Runner, batches: Sequence[Arrays], expected: Sequence[Arrays]) -> list[Finding] | None:
    """For a reference that keeps state: the port must follow it from call to call. None if that can't be told."""
    history = runner.calls(batches)
    where = _recurrent_places(runner)
    if not differ(history[0], history[-1]):
        return [
            Finding(
                "recurrent",
                "error",
                "state",
                "The reference carries its state from one call to the next; the port starts afresh each time.",
                "Keep the returned hidden state on the module, detached, and pass it to the next call.",
                confirmed=True,
                where=where,
                error=distance(expected[0], expected[-1]),
            )
        ]
    worst, is_compared = 0.0, False
    for path, wanted in expected[0].items():
        # The first call tells which output is this one, and in which layout.
        trials = [
            (distance({"": wanted}, {"": array.transpose(axes)}), own, axes)
            for own, array in history[0].items()
            for axes in itertools.permutations(range(array.ndim))
        ]
        error, own, axes = min(trials, key=lambda trial: np.inf if trial[0] is None else trial[0])
        if error is not None and error <= 10 * NOISE:
            is_compared = True
            for theirs, ours in zip(expected[1:], history[1:], strict=True):
                later = distance({"": theirs[path]}, {"": ours[own].transpose(axes)})
                worst = max(worst, 1.0 if later is None else later if later > max(NOISE, 20 * error) else 0.0)
    if not is_compared:
        return None
    message = "Both sides carry state, and agree on the first call, but not on later ones."
    fix = "Carry every part of the state (an LSTM has two), unchanged, and clear it only where the reference does."
    return [Finding("recurrent", "error", "state", message, fix, where=where, error=worst)] if worst else []


def _recurrent_places(runner: Runner) -> tuple[Place, ...]:
    program = runner.program
    names = [name for name, module in program.model.named_modules() if re.search("RNN|LSTM|GRU", type(module).__name__)]
    return (*(place for name in names for place in program.constructed(name)[:1]), program.functions.place("build"))
