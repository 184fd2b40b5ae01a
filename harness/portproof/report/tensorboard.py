"""Histograms and scalars for TensorBoard. Each side is a run with the same tags, so that TensorBoard overlays them."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from portproof.atomic import refuse_unwritable, replacing
from portproof.errors import UserError
from portproof.report.finding import Histograms
from portproof.report.report import Report
from portproof.report.text import as_line

_EVENTS = "events.out.tfevents.portproof"  # one name, so that a second run replaces the first
Entry = tuple[int, dict[str, Any]]  # the step, and the fields of a Summary.Value


def refuse_unusable(folder: Path) -> None:
    if find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs the tensorboard package. Install it with `pip install tensorboard`.")
    refuse_unwritable(folder, folder=True)
    if folder.is_dir():
        refuse_unwritable(folder / _EVENTS)


def write_events(reports: Sequence[Report], folder: Path) -> None:
    for number, report in enumerate(reports, start=1):
        name = re.sub(r"[^\w.-]+", "_", report.name)
        home = folder / f"{number}-{name}" if len(reports) > 1 else folder
        _write(home / "difference", _differences(report))
        for side in ("reference", "port"):
            _write(home / side, _side(report, side))


def _differences(report: Report) -> Iterator[Entry]:
    """Scalars over depth: the step is the layer's position."""
    yield 0, {"tag": "exit status", "simple_value": report.exit_status}
    for depth, row in enumerate(report.layers):
        values = {"error/alone": row.error, "error/accumulated": row.accumulated, "error/tolerance": row.tolerance}
        if row.spikes:
            values |= {f"spikes/{name}": value for name, value in vars(row.spikes).items()}
        yield from ((depth, {"tag": tag, "simple_value": v}) for tag, v in values.items() if v is not None)


def _side(report: Report, side: str) -> Iterator[Entry]:
    for term, sides in report.curves.items():
        for step, value in enumerate(sides.get(side, ())):
            if value is not None:
                yield step, {"tag": f"loss/{as_line(term)}", "simple_value": value}
    for depth, row in enumerate(report.layers):
        if row.histograms:
            tag = f"layers/{depth:04} {as_line(row.port or row.reference or row.kind)}"
            yield 0, {"tag": tag, "histo": _histogram(row.histograms, getattr(row.histograms, side))}
    seen: Counter[str] = Counter()
    for finding in report.findings:
        if histograms := finding.histograms:
            seen[finding.cause] += 1
            tag = f"findings/{finding.cause} {seen[finding.cause]}"
            yield 0, {"tag": tag, "histo": _histogram(histograms, getattr(histograms, side))}


def _histogram(histograms: Histograms, counts: Sequence[int]) -> dict[str, Any]:
    middles = [(low + high) / 2 for low, high in pairwise(histograms.edges)]
    return {
        "min": histograms.edges[0],
        "max": histograms.edges[-1],
        "num": sum(counts),
        "sum": sum(count * middle for count, middle in zip(counts, middles, strict=True)),
        "sum_squares": sum(count * middle * middle for count, middle in zip(counts, middles, strict=True)),
        "bucket_limit": histograms.edges[1:],
        "bucket": counts,
    }


def _write(run: Path, entries: Iterator[Entry]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event

    # TensorBoard's own EventFileWriter would import TensorFlow, which this process never does.
    from tensorboard.summary.writer.record_writer import RecordWriter

    try:
        run.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        raise UserError(f"Can't write {run}: {problem.strerror}.") from problem
    now = time.time()
    with replacing(run / _EVENTS) as draft, draft.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        for step, value in entries:
            writer.write(Event(wall_time=now, step=step, summary={"value": [value]}).SerializeToString())
