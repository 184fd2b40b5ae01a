"""What a sandboxed command sees of the files."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from portproof.sandbox.kernel import Change

COPY_LIMIT = 1 << 30  # bytes; to change something in place it is first copied, and a data set must not be


class Refused(Exception):
    def __init__(self, path: str, reason: str) -> None:
        self.path, self.reason = path, reason


class View:
    """The files as they are, with no protection."""

    def __init__(self, command: list[str], cwd: str, env: dict[str, str], folders: list[str], scratch: Path) -> None:
        self.command, self.cwd, self.env, self.scratch = command, cwd, env, scratch
        self.root = str(scratch / "root")
        self.folders = list(dict.fromkeys([cwd, *folders, *self._named_folders()]))
        self._began = time.time()

    def build(self) -> None:
        """In the supervisor. Raises OSError if the system does not allow it."""

    def confine(self) -> list[int]:
        """In the command's process, before it starts. Gives the descriptor that announces its changes, if any."""
        return []

    def answer(self, paths: dict[Change, str]) -> bool:
        """Whether the command's call is still to be made."""
        for change, path in paths.items():
            self.prepare(path, change)
        return True

    def prepare(self, path: str, change: Change) -> None:
        """The command is about to change `path`. Make that possible, or raise Refused."""

    def refuse_large(self, path: str) -> None:
        inside = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
        total = 0
        for status in map(os.lstat, inside if os.path.isdir(path) and not os.path.islink(path) else [path]):
            total += status.st_size if status.st_ctime < self._began else 0  # else it is in scratch space already
            if total > COPY_LIMIT:
                advice = "If the script only reads it, open it read-only"
                raise Refused(path, f"it is too large to copy to scratch space (over {COPY_LIMIT >> 30} GiB). {advice}")

    def copy(self, source: str, target: str, change: Change) -> None:
        """As much of a file as `change` will keep."""
        if change in ("overwrite", "replace", "remove"):
            Path(target).touch()
        else:
            self.refuse_large(source)
            shutil.copyfile(source, target)
        shutil.copystat(source, target)

    def _named_folders(self) -> Iterator[str]:
        for word in self.command[1:]:
            path = os.path.realpath(os.path.join(self.cwd, word.rpartition("=")[2]))
            if os.path.exists(path) and not within(path, str(self.scratch)):
                yield path if os.path.isdir(path) else os.path.dirname(path)


def within(path: str, *folders: str) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def fails_anyway(path: str, change: Change) -> bool:
    """Such a call changes nothing, and the script should get the system's own answer."""
    if not os.path.lexists(path):
        return change not in ("create", "replace", "overwrite", "edit") or not os.access(os.path.dirname(path), os.W_OK)
    if change in ("overwrite", "edit"):
        return not (os.path.isfile(path) and os.access(path, os.W_OK))
    return change == "create" or (change != "attributes" and not os.access(os.path.dirname(path), os.W_OK))
