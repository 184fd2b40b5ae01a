"""Which lines of the port's `preprocess` to blame, found by watching the image change from line to line."""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from portproof.checks.preprocessing import audio
from portproof.checks.preprocessing.difference import PipelineDifference
from portproof.ir.place import Place
from portproof.observe.record.places import place_of
from portproof.observe.record.setting import built_at
from portproof.report.finding import Finding
from portproof.source import reading
from portproof.source.edits import Candidate, Replace, SetArgument
from portproof_shared.ownership import owner
from portproof_shared.survey import as_picture

MAX_EVENTS = 2000  # a loop over pixels must not be followed to its end
# Only to order the lines that were seen to matter, and to stand in where there is no image to watch.
_WORDS = {
    "channel-order": r"bgr|rgb|imread|::-1|flip|\[2, ?1, ?0\]|convert\(|gr[ae]y",
    "value-range": r"normali[sz]e|mean|std|255|127|128|3276|scale|log|power|[-+*/]=? *[\d.]",
    "resize": r"resiz|interpol|antialias|thumbnail|zoom|resampl",
    "crop": r"crop|pad|top|left|stft|spectrogram|center|\[[^\]]*\w *:",
    "orientation": r"transpose|permute|flip|rot|mirror|swapaxes|moveaxis|\.T\b|exif|imread|::-1",
    "layout": r"transpose|permute|moveaxis|squeeze|None|tensor",
    "decoder": r"imread|open\(|decode|read_image",
}


@dataclass(frozen=True)
class ArrayStep:
    """A line that made or changed an array."""

    place: Place
    effects: frozenset[str]  # the causes that such a change can be


def watch(run: Callable[[str], object], path: str, original: np.ndarray | None) -> list[ArrayStep]:
    """Run the port on a file, whose pixels are `original` if it is a probe."""
    watcher = _Watcher(original)
    with _tracing(watcher.on_call):
        run(path)
    return watcher.steps


def blamed_lines(cause: str, steps: list[ArrayStep], function: Place) -> tuple[Place, ...]:
    """The likeliest first. A line that was left out is shown by its neighbours."""

    def worded(place: Place) -> bool:
        return bool(re.search(_WORDS.get(cause, "$^"), linecache.getline(place.file, place.line), re.IGNORECASE))

    ranks: dict[Place, int] = {}
    for step in reversed(steps):
        for place in _lines_of_statement(step.place):
            own = place == step.place
            if own or worded(place):
                rank = 4 * (cause in step.effects) + 2 * worded(place) + own
                ranks[place] = max(rank, ranks.get(place, 0))
    ordered = sorted(ranks, key=lambda place: -ranks[place])
    suspects = [place for place in ordered if ranks[place] >= 4][:2] or ordered[:1]
    origins = [origin for place in suspects for origin in _definitions(place)]
    origins.sort(key=lambda place: not worded(place))
    return tuple(dict.fromkeys([*suspects, *origins[:2], *ordered, function]))[:5]


@contextlib.contextmanager
def _tracing(function: Callable[[FrameType, str, Any], Any]) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


def _array_in(value: object) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().float().numpy() if not value.is_complex() else value.abs().detach().numpy()
    elif type(value).__module__.startswith("PIL.") and hasattr(value, "getpixel"):
        with contextlib.suppress(ValueError, OSError, AttributeError, AssertionError):  # closed with its file
            value = np.asarray(value)
    elif isinstance(value, list) and len(value) > 4 and all(isinstance(item, int | float) for item in value):
        value = np.array(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.size > 4:
        return value.astype(np.float64).squeeze()
    return None


class _Watcher:
    def __init__(self, original: np.ndarray | None) -> None:
        self.steps: list[ArrayStep] = []
        self._latest = None if original is None else _array_in(original)
        self._seen: dict[tuple[int, str], np.ndarray] = {}
        self._lines: dict[int, int] = {}  # the line that each frame is on
        self._constructed: dict[int, tuple[object, Place]] = {}  # holds each object, so that its id stays its own
        self._events = 0

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if owner(frame.f_code.co_filename) == "user":
            return self._on_user_event
        # A transform in a pipeline is run by a library, but was written where it was constructed.
        if frame.f_code.co_name == "__init__" and frame.f_back and owner(frame.f_back.f_code.co_filename) == "user":
            made = frame.f_locals.get("self")
            self._constructed[id(made)] = made, place_of(frame.f_back)
        if frame.f_code.co_name in ("forward", "__call__") and "self" in frame.f_locals:
            frame.f_trace_lines = False
            return self._on_transform_event
        return None

    def _on_user_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._events += 1
        if self._events > MAX_EVENTS:
            return None
        line = self._lines.get(id(frame))
        values = {**frame.f_locals, "return": argument if event == "return" else None}
        for name, value in values.items():
            array, known = _array_in(value), self._seen.get((id(frame), name))
            if array is not None and (known is None or not np.array_equal(array, known)):
                self._seen[id(frame), name] = array
                if line is not None:
                    self._note([Place(frame.f_code.co_filename, line)], array)
        self._lines[id(frame)] = frame.f_lineno
        if event == "return":
            del self._lines[id(frame)]
        return self._on_user_event

    def _on_transform_event(self, frame: FrameType, event: str, argument: Any) -> None:
        array = _array_in(argument) if event == "return" else None
        transform = frame.f_locals["self"]
        if array is not None and not hasattr(transform, "transforms"):  # a Compose does nothing itself
            made = self._constructed.get(id(transform))
            self._note([made[1]] if made else _constructions(transform), array)

    def _note(self, places: list[Place], array: np.ndarray) -> None:
        if places:
            self.steps += [ArrayStep(place, _effects(self._latest, array)) for place in places]
            self._latest = array


def _effects(before: np.ndarray | None, after: np.ndarray) -> frozenset[str]:
    old, new = None if before is None else as_picture(before), as_picture(after)
    if before is None or old is None or new is None:
        if before is None or np.array_equal(before, after):
            return frozenset()
        return frozenset({"value-range"} if before.size == after.size else {"crop", "resize"})
    effects = set()
    old_means, new_means = old.mean(axis=(0, 1)), new.mean(axis=(0, 1))
    if np.argsort(old_means).tolist() != np.argsort(new_means).tolist():
        effects.add("channel-order")
    old_slopes, new_slopes = _slopes(old), _slopes(new)
    if _heading(old_slopes) != _heading(new_slopes):
        effects.add("orientation")
    resized = sorted(old.shape[:2]) != sorted(new.shape[:2])
    # A crop moves the locator's means a little; a change of range moves them far.
    moved = max(abs(old_means.min() - new_means.min()), abs(old_means.max() - new_means.max()))
    if moved > (0.2 if resized else 1e-3) * np.abs(old).max():
        effects.add("value-range")
    if resized:
        same_pixels = np.isclose(np.abs(old_slopes).max(), np.abs(new_slopes).max(), rtol=0.06)
        effects |= {"crop", "resize"} if "value-range" in effects else {"crop" if same_pixels else "resize"}
    return frozenset(effects)


def locator(size: tuple[int, int], grey: bool) -> np.ndarray:
    """Pixels that show every effect at once: channels far apart, on a slope that is steepest across."""
    rows, columns = np.indices(size)
    slope = (50 * columns + 12 * rows) / max(size)
    return np.round(slope[..., None] + ([100] if grey else [190, 100, 10])).astype(np.uint8)


def _slopes(picture: np.ndarray) -> np.ndarray:
    grey = picture.mean(axis=2)
    return np.array([np.polyfit(np.arange(len(line)), line, 1)[0] for line in (grey.mean(axis=1), grey.mean(axis=0))])


def _heading(slopes: np.ndarray) -> tuple[int, list[bool]]:
    return int(np.abs(slopes).argmax()), (slopes > 0).tolist()


def _syntax(file: str) -> list[ast.AST]:
    return list(reading.read(file).parents)


def _constructions(transform: object) -> list[Place]:
    """Where a transform was made that is older than this call: as noted, or wherever the user names its class."""
    if isinstance(transform, torch.nn.Module) and (noted := built_at(transform)):
        return [place for place in noted[:1] if not place.library]
    files = {vars(module).get("__file__") or "<" for module in list(sys.modules.values()) if type(module) is ModuleType}
    own = (reading.read(file) for file in sorted(files) if owner(file) == "user")
    return [
        file.place(node) for file in own for node in file.parents if reading.called(node) == type(transform).__name__
    ]


def as_finding(difference: PipelineDifference, check: str, steps: list[ArrayStep], function: Place) -> Finding:
    where = tuple(dict.fromkeys([*difference.places, *blamed_lines(difference.cause, steps, function)]))
    said = {key: value for key, value in vars(difference).items() if key in Finding.__dataclass_fields__}
    return Finding(check=check, where=where, candidates=tuple(_candidates(difference, where, function)), **said)


def _candidates(difference: PipelineDifference, where: Sequence[Place], function: Place) -> Iterator[Candidate]:
    """A normalisation's settings, and as a last resort one more step on what preprocess() returns."""
    if difference.edits:
        yield Candidate(difference.edits)
    if difference.floor:
        yield from (Candidate((edit,)) for edit in audio.log_edits(difference.floor, where))
    for place in where if difference.statistics else ():
        if at := reading.call(place, "Normalize", "normalize"):
            first = int(reading.called(reading.syntax(at)) == "normalize")
            given = zip(("mean", "std"), difference.statistics, (first, first + 1), strict=True)
            yield Candidate(tuple(SetArgument(at, *each) for each in given), doubt=0)
    file = reading.read(function.file)
    definitions = (node for node in file.parents if isinstance(node, ast.FunctionDef) and node.name == "preprocess")
    results = [node.value for each in definitions for node in ast.walk(each) if isinstance(node, ast.Return)]
    for ending in difference.endings:
        yield Candidate(tuple(Replace(file.place(result), ending) for result in results if result), doubt=2.5)


def _lines_of_statement(place: Place) -> list[Place]:
    """Every line of the statement that holds this one."""
    nodes = [node for node in _syntax(place.file) if isinstance(node, ast.Assign | ast.AugAssign | ast.Return)]
    for node in nodes:
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        if place.line in lines:
            return [Place(place.file, line) for line in lines]
    return [place]


def _definitions(place: Place) -> list[Place]:
    """Where the constants and offsets that a line reads are set."""
    nodes = _syntax(place.file)
    names = [node for node in nodes if isinstance(node, ast.Name)]
    here = [name for name in names if name.lineno == place.line]
    read = {name.id for name in here if isinstance(name.ctx, ast.Load)}
    stores = [name for name in names if isinstance(name.ctx, ast.Store) and name.id in read]
    # A name that is set again and again is the image itself.
    once = [name for name in stores if sum(other.id == name.id for other in stores) == 1]
    return list(dict.fromkeys(Place(place.file, name.lineno) for name in once if name.lineno != place.line))
