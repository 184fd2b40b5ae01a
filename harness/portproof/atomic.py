"""Writing a file whole or not at all, and never over what is the user's."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from portproof.errors import UserError


def refuse_unwritable(path: Path, *, folder: bool = False, overwrite: bool = True) -> None:
    """Raise now what writing `path` would raise after the long work."""
    if not overwrite and os.path.lexists(path):
        raise UserError(f"{path} already exists. Choose another name, or pass --overwrite.")
    if os.path.exists(path) and os.path.isdir(path) != folder:
        raise UserError(f"Can't write {path}: it is {'not ' if folder else ''}a folder.")
    if _is_stream(path):
        return
    if not os.path.isdir(path.resolve().parent):
        raise UserError(f"Can't write {path}: the folder {path.parent} does not exist. Create it first.")
    with _scratch_beside(path):
        pass


def refuse_foreign(path: Path, kind: str, start: str) -> None:
    """Only an earlier output of the same `kind` is replaced. `start` is a pattern for how each of those begins."""
    refuse_unwritable(path)
    if path.is_file() and not _is_stream(path):
        with path.open("rb") as file:
            text = file.read(1 << 16).decode("utf-8", "replace")
        if text and not re.match(start, text, re.DOTALL):
            raise UserError(f"{path} exists and is not {kind} that portproof wrote. Choose another name, or remove it.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name at which to make a file or a folder. It becomes `path` only if the block succeeds.

    A folder that exists takes the new one's files, and keeps its others.
    """
    target = path.resolve()
    with _scratch_beside(path) as scratch:
        (scratch / "new").mkdir()
        draft = scratch / "new" / target.name
        yield draft
        if draft.is_dir() and target.is_dir():
            for file in sorted(draft.iterdir()):
                file.replace(target / file.name)
        else:
            draft.replace(target)


def write_text(path: Path, text: str) -> None:
    if _is_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _is_stream(path: Path) -> bool:
    """/dev/stdout and pipes are written to, never replaced."""
    return str(path) in ("/dev/stdout", "/dev/stderr") or (
        os.path.exists(path) and not (path.is_file() or path.is_dir())
    )


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """A rename is atomic only within one file system."""
    try:
        scratch = Path(tempfile.mkdtemp(prefix=".portproof-", dir=path.resolve().parent))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as problem:
        raise UserError(f"Can't write {path}: {problem.strerror or problem}.") from problem
