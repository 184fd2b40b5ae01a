"""Where namespaces are forbidden: Landlock denies writes outside scratch space, and the command runs in a mirror.

The mirror is a tree of links to the real files. A link becomes a copy just before the command changes it. The working
folder, the home folder and the paths among the arguments lead into the mirror; other absolute paths are read-only.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections import deque
from pathlib import Path

from portproof.sandbox import kernel, remove
from portproof.sandbox.kernel import FOLLOW_LINKS, Change
from portproof.sandbox.view import Refused, View, fails_anyway, within

_OURS = "/./"  # begins the target of each link to a real file, which tells it from the user's own links
_MOST_ENTRIES = 200_000  # made beforehand, since os.walk and rmtree don't enter a linked folder
_SHARED = "/dev/shm"
_DEVICES = ("/dev", "/proc", "/sys")
_PLACES = re.compile(r"HOME|PWD|PYTHONPATH|\w+_(HOME|DIR|CACHE)")


class Mirror(View):
    def build(self) -> None:
        temporary = self.scratch / "tmp"
        temporary.mkdir()
        streams = list(filter(os.path.isfile, ("/proc/self/fd/1", "/proc/self/fd/2")))
        self._streams = list(map(os.path.realpath, streams))
        self._rules = kernel.landlock_rules([str(self.scratch), _SHARED], [*_DEVICES, *streams])
        self._shared: set[str] = set()
        os.mkdir(self.root)
        self._fill(self.root, "/")
        self._unfold([self._resolve(self.root + folder, "attributes") for folder in self.folders])
        self.command = [self.command[0], *map(self._inside, self.command[1:])]
        self.env = {name: self._inside(text) if _PLACES.fullmatch(name) else text for name, text in self.env.items()}
        self.cwd = self.root + self.cwd
        self.env |= {"TMPDIR": str(temporary), "PWD": self.cwd}

    def _inside(self, word: str) -> str:
        def moved(match: re.Match[str]) -> str:
            is_path = os.path.isdir("/" + match[0].split("/")[1]) and match[0].strip("/")
            return self.root + match[0] if is_path and not within(match[0], str(self.scratch), *_DEVICES) else match[0]

        return re.sub(r"(?:^|(?<=[=:,]))/(?!/)[^:,]*", moved, word)

    def _fill(self, folder: str, real: str) -> int:
        entries = list(os.scandir(real)) if os.access(real, os.R_OK) else []
        for entry in entries:
            copy, target = os.path.join(folder, entry.name), _OURS + entry.path.lstrip("/")
            if entry.is_symlink():
                target = os.readlink(entry)
                target = self.root + target if os.path.isabs(target) else target
            if entry.path != str(self.scratch):
                os.symlink(target, copy)
        return len(entries)

    def _expand(self, link: str) -> int:
        """A link to a folder becomes a folder of links."""
        os.mkdir(spare := str(self.scratch / "spare"))
        count = self._fill(spare, _real(link))
        kernel.exchange(spare, link)
        os.unlink(spare)
        return count

    def _unfold(self, folders: list[str]) -> None:
        queue, count = deque(folders), 0
        while queue and count < _MOST_ENTRIES:
            for entry in os.scandir(queue.popleft()):
                if not (real := _real(entry.path)):
                    queue += [entry.path] if entry.is_dir(follow_symlinks=False) else []
                elif entry.name.endswith(".py") and entry.is_file():  # else __file__ resolves to the real folder
                    with contextlib.suppress(OSError):
                        self._copy_up(entry.path, "edit")
                elif entry.is_dir() and count < _MOST_ENTRIES and not _is_bulk(real):
                    count += self._expand(entry.path)
                    queue.append(entry.path)

    def _copy_up(self, link: str, change: Change) -> None:
        self.copy(_real(link), spare := str(self.scratch / "spare-file"), change)
        os.replace(spare, link)

    def _resolve(self, path: str, change: Change) -> str:
        """As realpath does, but our links on the way become the mirror's own folders and files."""
        follows = change in FOLLOW_LINKS
        here, names, hops = "/", deque(name for name in path.split("/") if name), 0
        while names and hops < 40:
            step = os.path.normpath(os.path.join(here, names.popleft()))
            if os.path.islink(step) and (names or follows):
                real = _real(step) if within(step, self.root) else ""
                if os.path.isdir(real) and not within(real, *_DEVICES):
                    self._expand(step)
                elif os.path.isfile(real) and not names:
                    self._copy_up(step, change)
                else:
                    target, hops = os.readlink(step), hops + 1
                    names.extendleft(name for name in reversed(target.split("/")) if name)
                    step = "/" if os.path.isabs(target) else here
            here = step
        return here

    def confine(self) -> list[int]:
        kernel.restrict(self._rules)
        return [kernel.announce_changes()]

    def prepare(self, path: str, change: Change) -> None:
        if "/__pycache__" in path and not within(path, self.root):
            raise OSError(errno.EROFS, "Python does without it")
        path = self._resolve(path, change)
        if within(path, str(self.scratch)) or fails_anyway(path, change):
            return
        if within(path, _SHARED):  # data loaders' workers need it, but it may hold the user's files too
            if not os.path.lexists(path):
                self._shared.add(path)
                with open(self.scratch / "shared", "ab") as journal:
                    journal.write(os.fsencode(path) + b"\0")
            if path.removesuffix(" (deleted)") in self._shared:
                return
        elif change in ("overwrite", "edit") and within(path, "/proc", "/sys", *self._streams):
            return
        raise Refused(
            path,
            "this system forbids mount namespaces, so a write to an absolute path can't be redirected. "
            "Use a relative path, or give the path as an argument",
        )

    @staticmethod
    def clear_shared_memory(scratch: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            for path in map(Path, os.fsdecode((scratch / "shared").read_bytes()).split("\0")[:-1]):
                if path.is_dir() and not path.is_symlink():
                    remove(path)
                else:
                    path.unlink(missing_ok=True)


def _real(link: str) -> str:
    """The file that one of our links stands for; else empty."""
    target = os.readlink(link) if os.path.islink(link) else ""
    return target[2:] if target.startswith(_OURS) else ""


def _is_bulk(folder: str) -> bool:
    is_environment = any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
    return is_environment or folder in _DEVICES or folder.endswith("/.git")
