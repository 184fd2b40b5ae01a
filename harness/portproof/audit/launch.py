"""An audit runs in a process of its own, in the sandbox. This one imports no framework."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from portproof.errors import UserError
from portproof.report.json_file import render
from portproof.report.report import Report
from portproof.sandbox import Sandbox

_START = "import sys; sys.path.append({home!r}); from portproof.audit.launch import serve; serve(*{job!r})"


def audit_safely(words: Sequence[str], steps: int, strict: bool, unprotected: bool) -> Report:
    """`words` are as they would follow `python`: a script or `-m MODULE`, then its arguments."""
    with Sandbox(unprotected) as box:
        file = box.results / "report.json"
        start = _START.format(home=str(Path(__file__).parents[2]), job=(str(file), steps, strict))
        status = box.run([sys.executable, "-Pc", start, *words], stdout=2)  # what it prints stays clear of the report
        if not file.exists():
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise UserError(f"The script's process {how} before the audit was over.")
        file.write_text(box.outside(file.read_text()))
        return replace(Report.load(file), folder=Path(json.loads(file.read_text())["folder"]))


def serve(file: str, steps: int, strict: bool) -> None:
    from portproof.audit.run import audit
    from portproof.observe.script import Script

    script = Script.from_words(sys.argv[1:])
    report = audit(script, steps, strict)
    Path(file).write_text(json.dumps(json.loads(render([report])) | {"folder": str(script.folder)}))
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(0)  # the script's threads may never end
