"""Audio front ends: the port is run again with its short-time Fourier transform framed and windowed in other ways."""

from __future__ import annotations

import ast
import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode

from portproof.checks.preprocessing.agreement import Agreement, relative_error
from portproof.checks.preprocessing.arrays import explain_values
from portproof.checks.preprocessing.difference import Floor, PipelineDifference
from portproof.ir.place import Place
from portproof.observe.record import stft
from portproof.observe.record.places import user_places
from portproof.source import reading
from portproof.source.edits import Edit, Replace
from portproof_shared.survey import Unusable

_MESSAGES = {
    "frames": ("crop", "the signal is cut into other frames than in the reference."),
    "window": ("crop", "the frames are weighted by another window than in the reference."),
    "power": ("value-range", "the spectrum is raised to another power than in the reference."),
}


class _Transforms(TorchFunctionMode):
    """Notes the first call of torch.stft, also one in a library, and makes each with these changes."""

    def __init__(self, changes: Sequence[stft.Change] = ()) -> None:
        super().__init__()
        self._changes = changes
        self.settings: dict[str, Any] = {}
        self.places: tuple[Place, ...] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "stft":
            return func(*args, **(kwargs or {}))
        settings = stft.settings_of(args, kwargs or {})
        self.settings, self.places = self.settings or settings, self.places or user_places(sys._getframe(1))
        return stft.changed(settings, self._changes)


def explain_front_end(
    run: Callable[[], np.ndarray], reference: np.ndarray, agreement: Agreement, name: str
) -> list[PipelineDifference]:
    """Empty unless the changed port agrees, by itself or after one more change of its values."""
    with warnings.catch_warnings(action="ignore"):
        with _Transforms() as seen:
            own = run()
        if not seen.settings or (own.shape == reference.shape and explain_values(own, reference, agreement, name)):
            return []
        error, results = relative_error(own, reference), []
        for changes in stft.alternatives(seen.settings):
            with contextlib.suppress(Unusable), _Transforms(changes):
                if agreement.holds(result := run(), reference):
                    return _differences(changes, seen.places, name, error, relative_error(result, reference))
                results += [(changes, result)] * (result.shape == reference.shape)
    for changes, result in results:
        if rest := explain_values(result, reference, agreement, name):
            return [*_differences(changes, seen.places, name, error, None), *rest]
    return []


def _differences(
    changes: Sequence[stft.Change], places: tuple[Place, ...], name: str, error: float | None, after: float | None
) -> list[PipelineDifference]:
    """Frames and window are one call's settings, and so one finding."""
    found, own = [], tuple(place for place in places if not place.library)
    for cause in dict.fromkeys(_MESSAGES[change.subject][0] for change in changes):
        group = [change for change in changes if _MESSAGES[change.subject][0] == cause]
        message, (fix, *does) = f"For {name}, {_MESSAGES[group[0].subject][1]}", stft.in_words(group)
        edits = tuple(edit for change in group for edit in change.edits(next(iter(own), None)))
        where = own[:2] * (cause == "crop")
        found.append(
            PipelineDifference(cause, message, fix, True, does[0], does[1], error, after, places=where, edits=edits)
        )
    return found


def log_edits(floor: Floor, where: Sequence[Place]) -> Iterator[Edit]:
    """The logarithm's argument without its own offset or floor, and with the reference's."""
    for at in filter(None, (reading.call(place, "log", "log10", "log2") for place in where[:3])):
        file, call = reading.read(at.file), reading.syntax(at)
        given = reading.argument(call, "input", 0) or getattr(getattr(call, "func", None), "value", None)
        plain = given.left if isinstance(given, ast.BinOp) and isinstance(given.op, ast.Add) else given
        if reading.called(plain) in ("clamp", "clamp_min", "clip", "maximum"):
            receiver = plain.func.value  # type: ignore[union-attr]
            plain = reading.argument(plain, "input", 0) if ast.unparse(receiver) in file.imports else receiver
        if given and plain:
            code = file.code(plain) if isinstance(plain, ast.Name | ast.Call) else f"({file.code(plain)})"
            own = getattr(getattr(given, "right", None), "value", 0)
            offset = floor.offset + (own if isinstance(own, float) and plain is not given else 0)
            forms = [f"{code} + {offset:.3g}"] * (offset > 1e-3 * abs(floor.offset))
            for form in (*forms, f"{code}.clip(min={floor.least:g})", f"{code} + {floor.least:g}"):
                yield Replace(file.place(given), form, verbatim=True)
