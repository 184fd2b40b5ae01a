"""What the user keeps of a reference, a trace or a lock, is used only while it still matches the folder."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from portproof.errors import UserError
from portproof.frontends.trace import lock
from portproof.frontends.trace.file import Trace
from portproof.frontends.trace.job import relative
from portproof.ledger.entry import Omission
from portproof.project.project import Project
from portproof.report.text import some_of
from portproof_shared.fingerprint import digest, listing


def open_stored(path: Path, project: Project, job: dict[str, Any]) -> Trace:
    folder, is_lock = relative(project.folder, Path.cwd()), path.name == lock.NAME
    command = ["portproof", "lock", folder] if is_lock else ["portproof", "record", folder, "-o", str(path)]
    renewal = shlex.join(command + ["--seed", str(job["seed"])] * bool(job["seed"]))
    trace = lock.opened(path, project.folder, renewal) if is_lock else Trace.open(path, project.folder)
    if change := next(changes(trace.section("made_from"), project, job), None):
        raise UserError(
            f"The {'lock' if is_lock else 'trace'} {path} is out of date: {change}. Renew it with `{renewal}`."
        )
    return trace


def changes(made_from: dict[str, Any], project: Project, job: dict[str, Any]) -> Iterator[str]:
    for key, then in made_from["settings"].items():
        if key == "--seed" and job["seed"] != then:
            yield f"it was recorded with --seed {then}"
        elif job["settings"].get(key, then) != then:
            yield f"`{key}` in port.toml has changed"
    folder, gone = project.folder, _gone(made_from, project)
    for name, then in made_from["files"].items():
        if name not in gone and digest(str(folder / name)) != then:
            yield f"{name} has changed"
    stated = [relative(file, folder) for file in filter(None, [job["reference"]["file"], *job["files"]])]
    appeared = [name for name in stated if (folder / name).is_file() and name not in made_from["files"]]
    appeared += [name for name in made_from.get("absent", ()) if (folder / name).exists()]
    yield from (f"{name} was not there when it was recorded" for name in appeared)
    # A gate may have none of the reference's code. Where it has some, what that code reads must be there too.
    if any(name.endswith(".py") and name not in gone for name in made_from["files"]):
        yield from (f"{name} is gone" for name in gone if name.endswith(".py") or not _is_stated(name, made_from))
        for name, then in made_from.get("listings", {}).items():
            if listing(str(folder / name)) != then and not _is_stated(name, made_from):
                yield f"the folder {name} holds other files"


def unchecked(made_from: dict[str, Any], project: Project) -> tuple[Omission, ...]:
    """For the verdict: the recorded files that this checkout lacks."""
    if not (gone := _gone(made_from, project)):
        return ()
    reason = f"The reference's sources were not checked for changes, since they are not here: {some_of(gone, 3)}."
    return (Omission("architecture", "the reference's sources", reason),)


def _gone(made_from: dict[str, Any], project: Project) -> list[str]:
    return [name for name in made_from["files"] if not (project.folder / name).exists()]


def _is_stated(name: str, made_from: dict[str, Any]) -> bool:
    """What port.toml names may be too large or too private for a checkout."""
    settings = made_from["settings"]
    patterns = [spec["file"] for spec in (*settings["inputs"], *settings["targets"]) if spec["file"]]
    patterns += [*settings["samples"], *settings["reference.depends"]]
    if checkpoint := settings["reference.checkpoint"]:
        patterns += [checkpoint.removesuffix(".index").partition(".data-")[0] + "*"]
    name, patterns = name.lower(), [Path(pattern).as_posix().lower() for pattern in patterns]
    return any(fnmatch(name, each) or fnmatch(name, f"{each}/*") or each.startswith(f"{name}/") for each in patterns)
