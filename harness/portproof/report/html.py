"""The report as one HTML file that needs no network. Jinja escapes every value; the script only folds and filters."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from portproof.explain.catalogue import causes
from portproof.report import charts, text, wording
from portproof.report.checklist import checklist, next_action
from portproof.report.finding import SampleView
from portproof.report.report import Report, overall_verdict

_PAGE = Path(__file__).parent / "page"
_PICTURE_BUDGET = 2_000_000  # characters of base64, which keeps the file small enough to send
_FRAME = Markup(
    '<iframe title="portproof report" sandbox="allow-scripts" '
    'style="width:100%;height:640px;border:1px solid #8884;border-radius:8px" srcdoc="{}"></iframe>'
)


def render(reports: Sequence[Report]) -> str:
    style, script = ((_PAGE / name).read_text(encoding="utf-8") for name in ("report.css", "report.js"))
    template = _environment().get_template("page.html")
    return template.render(
        reports=reports,
        verdict=overall_verdict(reports),
        style=Markup(style),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def notebook_frame(report: Report) -> str:
    """In a frame, so that neither the notebook's styles nor ours reach the other."""
    return str(_FRAME.format(render([report])))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals |= {
        "charts": charts,
        "text": text,
        "wording": wording,
        "causes": causes(),
        "checklist": checklist,
        "next_action": next_action,
        "row_numbers": _row_numbers,
        "findings_by_layer": _findings_by_layer,
        "findings_by_place": _findings_by_place,
        "within_budget": _within_budget,
    }
    environment.filters["prose"] = _prose
    return environment


def _printable(value: Any) -> Any:
    return text.as_text(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _prose(sentence: str) -> Markup:
    """Our sentences quote code in backticks."""
    parts = re.split(r"`([^`\n]+)`", text.as_text(sentence))
    return Markup("").join(Markup("<code>{}</code>").format(p) if i % 2 else escape(p) for i, p in enumerate(parts))


def _row_numbers(report: Report, side: str) -> dict[str, int]:
    """Name -> its row of the layer table: one that differs, if the name has several."""
    rows = sorted(enumerate(report.layers), key=lambda item: (item[1].status != "agrees", -item[0]))
    return {name: number for number, row in rows if (name := getattr(row, side))}


def _findings_by_layer(report: Report) -> dict[int, list[int]]:
    """Row -> the findings that name it."""
    rows = {side: _row_numbers(report, side) for side in ("reference", "port")}
    found: dict[int, list[int]] = {}
    for number, finding in enumerate(report.findings):
        for row in {rows[side].get(name) for side in rows for name in getattr(finding, side)}:
            if row is not None:
                found.setdefault(row, []).append(number)
    return found


def _findings_by_place(report: Report) -> dict[tuple[str, int], int]:
    """The lines of the initialisation timeline that an error points at."""
    return {
        (place.file, place.line): number
        for number, finding in enumerate(report.findings)
        if finding.check == "init" and finding.severity == "error"
        for place in finding.where[:1]
    }


def _within_budget(samples: Sequence[SampleView]) -> list[SampleView]:
    """The samples, the later ones without their pictures if there are too many."""
    kept, size = [], 0
    for sample in samples:
        size += len(sample.reference) + len(sample.port) + len(sample.difference)
        kept.append(sample if size <= _PICTURE_BUDGET else SampleView(sample.name, sample.error))
    return kept
