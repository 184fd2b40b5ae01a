"""The JSON report, described by schema.json. It holds no times and no pictures, so two runs write the same bytes."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from portproof.errors import UserError
from portproof.report.checklist import checklist
from portproof.report.finding import SampleView
from portproof.report.report import Report, overall_verdict

FORMAT = 1
_LEFT_OUT = {"folder", "evidence", "explains", "histograms", "candidates", "numbers", "span"}


def to_dict(report: Report) -> dict[str, Any]:
    return {"format": FORMAT, "verdict": report.verdict, **_plain(report), "checklist": _plain(checklist(report))}


def render(reports: Sequence[Report]) -> str:
    if len(reports) == 1:
        content = to_dict(reports[0])
    else:
        content = {"format": FORMAT, "verdict": overall_verdict(reports), "reports": [to_dict(r) for r in reports]}
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def load(path: Path) -> Report:
    from pydantic import TypeAdapter

    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise UserError(f"{path} is a report of format {content['format']}; this portproof reads {FORMAT}.")
        return TypeAdapter(Report).validate_python(content)
    except (OSError, ValueError, KeyError, TypeError) as problem:
        raise UserError(f"{path} is not portproof's JSON report of one port: {problem}") from problem


def _plain(value: Any) -> Any:
    if isinstance(value, SampleView):
        return {"name": value.name, "error": _plain(value.error)}
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if f.name not in _LEFT_OUT}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "item"):  # a NumPy scalar
        value = value.item()
    # JSON has no NaN or infinity, and most parsers refuse Python's spelling of them.
    return None if isinstance(value, float) and not math.isfinite(value) else value
