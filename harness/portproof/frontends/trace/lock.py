"""The lock file: a line that names its format, then a trace, compressed with xz.

A small model's trace is whole. A large one's has sketches in place of its weights, and lacks what was computed with
them. Every check runs on a lock as it does on a trace, so the two can't disagree on what both hold.
"""

from __future__ import annotations

import io
import json
import lzma
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from portproof.errors import UserError
from portproof.frontends.trace.file import Trace
from portproof.frontends.trace.sketch import Sketch, binned
from portproof.ledger.entry import Omission
from portproof_shared.tracefile import TraceWriter
from portproof_shared.training_probes import positions, thinned

NAME = "portproof.lock"
FORMAT = 1
START = r"portproof lock (\d{1,6})\r?\n"
_FEW = 128  # elements, below which a sketch is no smaller
_MANY = 2**14
_STEP_SAMPLES = 40_000  # elements, over all weights and all experiments on the training step
_SLOW_TO_COMPRESS = 32 << 20


@dataclass(frozen=True)
class Thrift:
    """What a lock leaves out."""

    weights: bool = False
    random_samples: bool = False


def opened(path: Path, folder: Path, renewal: str) -> Trace:
    """`renewal` is the command that writes it."""
    name, advice = f"The lock {path}", f"Write it with `{renewal}`."
    try:
        line, _, content = path.read_bytes().partition(b"\n")
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. {advice}") from error
    if not (start := re.match(START, line.decode("latin-1") + "\n")):
        raise UserError(f"{path} is not a lock. Remove it. {advice}")
    if int(start[1]) > FORMAT:
        raise UserError(f"{name} has format {start[1]}, newer than this portproof reads. Upgrade portproof.")
    try:
        return Trace(io.BytesIO(lzma.decompress(content, lzma.FORMAT_XZ)), folder, name)
    except lzma.LZMAError:
        raise UserError(f"{name} is damaged. {advice}") from None


def omissions(trace: Trace) -> tuple[Omission, ...]:
    """What the checks can't notice that it lacks."""
    if not any(len(trace.sketch(key).samples) for key in trace.sketches):
        return ()
    reason = "The lock holds only a sample of each. Run without --locked to compare all."
    return (Omission("init", "every element of the loaded weights", reason),)


def packed(sections: Mapping[str, Any], arrays: Iterator[tuple[str, np.ndarray | Sketch]]) -> bytes:
    stream, sketches = io.BytesIO(), {}
    writer = TraceWriter(stream)
    for key, value in arrays:
        if isinstance(value, Sketch):
            sketches[key] = {"shape": value.shape, "seed": value.seed, "gain": value.gain}
            writer.add_array(f"levels/{key}", value.levels)
            writer.add_array(f"samples/{key}", value.samples)
        else:
            writer.add_array(key, value)
    for name, content in {**sections, "lock": {"sketches": sketches}}.items():
        writer.put(name, content)
    writer.finish()
    preset = 0 if stream.tell() > _SLOW_TO_COMPRESS else 6
    return f"portproof lock {FORMAT}\n".encode() + lzma.compress(stream.getbuffer(), preset=preset)


def locked(trace: Trace, thrift: Thrift) -> bytes:
    dropped = tuple(_dropped(trace)) if thrift.weights else ()
    texts = {name: text for name, text in trace.texts().items() if not f"{name}/".startswith(dropped)}
    weights = {entry["name"]: entry for entry in trace.section("model")["weights"]}
    thresholds = _fractions([text for name, text in texts.items() if name.startswith("graph/")])

    sections = {name: json.loads(text) for name, text in texts.items()}
    measured = sections.get("training", {}).get("measured") if thrift.weights else None
    if measured:
        measured["most"] = min(max(_STEP_SAMPLES // max(1, sum(map(len, measured["samples"].values()))), 16), 256)

    def arrays() -> Iterator[tuple[str, np.ndarray | Sketch]]:
        for key in (key for key in trace.array_keys() if not key.startswith(dropped)):
            kind, _, name = key.partition("/")
            array = trace.array(key)
            if thrift.weights and kind in ("built", "initial") and not _is_needed_whole(array, weights[name]):
                yield key, Sketch.of(array, kind == "built" and weights[name]["loaded"])
            # The first gradients stay whole: they decide whether another rule is an error or a warning.
            elif measured and key.startswith("training/samples/") and "/first/" not in key:
                shapes = [weights[each]["shape"] for each in measured["samples"][name.removeprefix("samples/")]]
                parts = np.split(array, np.cumsum([len(positions(math.prod(shape))) for shape in shapes]))
                yield key, np.concatenate([thinned(part, measured["most"]) for part in parts])
            elif thrift.random_samples and "/draws/" in key and _is_uniform(array):
                yield key, binned(array, thresholds)
            else:
                yield key, array

    return packed(sections, arrays())


def _dropped(trace: Trace) -> Iterator[str]:
    """The prefixes of what was computed with the weights as built."""
    return (f"observed/{name}/built/" for name in trace.section("model")["passes"])


def _is_needed_whole(array: np.ndarray, weight: Mapping[str, Any]) -> bool:
    if array.size <= _FEW or weight["probe"]["kind"] == "built":  # no probe takes its place
        return True
    # A port may swap the colours in its first layer, and in its preprocessing too.
    meets_colours = weight["loaded"] and array.ndim > 2 and array.shape[-2] <= 4 and array.size <= _MANY
    is_constant = len(np.unique(array.flat[:_MANY])) <= 4 and len(np.unique(array)) <= 4
    return meets_colours or is_constant or not np.isfinite(array).all()


def _is_uniform(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.size > 8 * _FEW and array.min() >= 0 and array.max() < 1


def _fractions(graphs: list[str]) -> np.ndarray:
    """Every number in the graphs that may be a rate of dropping or of keeping."""
    found = {float(number) for text in graphs for number in re.findall(r"(?<=[\[:,])0\.\d+(?=[\],}])", text)}
    rates = [rate for rate in found if 0.005 < rate < 0.995]
    floors = any('"Floor"' in text for text in graphs)  # floor(keep + sample), as TensorFlow 1 spells dropout
    return np.array(rates + [1 - rate for rate in rates if floors])
