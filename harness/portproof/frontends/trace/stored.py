"""Traces that the user keeps: opening one only if it still matches the folder."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from portproof.errors import UserError
from portproof.frontends.trace.file import Trace
from portproof.frontends.trace.job import relative
from portproof.project.project import Project
from portproof_shared.fingerprint import digest


def open_stored(path: Path, project: Project, job: dict[str, Any]) -> Trace:
    trace = Trace.open(path, project.folder)
    if change := next(_changes(trace.section("made_from"), project, job), None):
        command = ["portproof", "record", relative(project.folder, Path.cwd()), "-o", str(path)]
        command += ["--seed", str(job["seed"])] * bool(job["seed"])
        raise UserError(f"The trace {path} is out of date: {change}. Renew it with `{shlex.join(command)}`.")
    return trace


def _changes(made_from: dict[str, Any], project: Project, job: dict[str, Any]) -> Iterator[str]:
    """A file that is absent is no change: a gate may have neither the author's code nor the checkpoint."""
    for key, then in made_from["settings"].items():
        if key == "--seed" and job["seed"] != then:
            yield f"it was recorded with --seed {then}"
        elif job["settings"].get(key, then) != then:
            yield f"`{key}` in port.toml has changed"
    for name, then in made_from["files"].items():
        if digest(str(project.folder / name)) not in (None, then):
            yield f"{name} has changed"
    for file in map(Path, filter(None, [job["reference"]["file"], *job["files"]])):
        if file.is_file() and relative(file, project.folder) not in made_from["files"]:
            yield f"{relative(file, project.folder)} was not there when it was recorded"
