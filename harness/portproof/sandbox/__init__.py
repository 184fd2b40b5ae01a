"""Running a command so that it can't change the user's files. It reads them as usual, and writes to scratch space.

    with Sandbox() as box:
        status = box.run([python, "train.py"], cwd=folder)
        found = (box.results / "found.json").read_text()

This guards against accidents, not against a hostile program: the network and other processes stay within reach.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from portproof.errors import UserError

METHODS = ("overlay", "mirror")  # the first that the system allows is used
_PREFIX = "portproof-sandbox-"
_START = "import sys; sys.path.append(sys.argv[1]); from portproof.sandbox.keeper import main; main(int(sys.argv[2]))"
_WAY_OUT = "To let it change your files as it would on its own, pass --unprotected."


class Sandbox:
    """For one command. What that writes in `results` can be read until the block ends; all else is lost."""

    def __init__(self, unprotected: bool = False) -> None:
        if not unprotected and sys.platform != "linux":
            raise UserError(f"The script was not run: its writes can be kept from your files only on Linux. {_WAY_OUT}")
        self._methods = ("unprotected",) if unprotected else METHODS
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Sandbox:
        self._scratch = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        self._stack.callback(remove, self._scratch)
        if sys.platform == "linux":
            self._stack.callback(os.close, _claim(self._scratch))
            _remove_abandoned(self._scratch.parent)
        self.results = self._scratch / "results"
        self.results.mkdir()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def outside(self, text: str) -> str:
        """Where the command ran in a mirror, the paths that it saw have a prefix. This gives the real ones."""
        return text.replace(str(self._scratch / "root"), "")

    def run(
        self,
        command: Sequence[str | Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdout: IO[Any] | int | None = None,
        stderr: IO[Any] | int | None = None,
        timeout: float | None = None,
        folders: Iterable[Path] = (),
    ) -> int:
        """The exit status, negative for a signal. No process that the command started outlives it.

        The streams are open files or descriptors, not pipes to be read later. `folders` are the user's folders other
        than `cwd` and those among the arguments. Raises UserError if there is no protection or a write was refused,
        and subprocess.TimeoutExpired.
        """
        words = [str(word) for word in command]
        if sys.platform != "linux":
            return subprocess.run(words, cwd=cwd, env=env, stdout=stdout, stderr=stderr, timeout=timeout).returncode
        job = {
            "command": words,
            "cwd": os.path.realpath(cwd or "."),
            "env": dict(os.environ if env is None else env),
            "folders": [os.path.realpath(folder) for folder in folders],
            "scratch": str(self._scratch),
            "methods": self._methods,
        }
        line, theirs = socket.socketpair()
        with theirs:
            start = [sys.executable, "-ISc", _START, str(Path(__file__).parents[2]), str(theirs.fileno())]
            # In a session of its own, the keeper outlives a signal to our whole group, and clears up.
            keeper = subprocess.Popen(
                start, stdout=stdout, stderr=stderr, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._stack.callback(keeper.wait)
        self._stack.enter_context(line)
        self._stack.callback(line.shutdown, socket.SHUT_WR)
        line.sendall(json.dumps(job).encode() + b"\n")
        line.settimeout(timeout)
        with line.makefile() as answers:
            try:
                return _status(json.loads(answers.readline() or "{}"))
            except TimeoutError:
                line.sendall(b"stop")
                raise subprocess.TimeoutExpired(words, timeout or 0) from None


def _status(answer: dict[str, Any]) -> int:
    match answer:
        case {"status": status}:
            return int(status)
        case {"refused": path, "reason": reason}:
            raise UserError(f"The script was stopped before it changed {path}: {reason}. {_WAY_OUT}")
        case {"unavailable": reasons}:
            problem = f"this system has no way to keep its writes from your files ({reasons})"
            raise UserError(f"The script was not run: {problem}. {_WAY_OUT}")
    raise UserError(f"The script could not be run: {answer.get('failed', 'the process that guards it was killed')}.")


def remove(scratch: Path) -> None:
    """Also the folders in it that were made read-only."""
    for parent, names, _ in os.walk(scratch):
        for folder in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(0o700)
    shutil.rmtree(scratch, ignore_errors=True)


def _claim(scratch: Path) -> int:
    """A lock, which the system releases however its holder ends."""
    import fcntl

    descriptor = os.open(scratch, os.O_RDONLY | os.O_NOFOLLOW)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        on_failure.pop_all()
    return descriptor


def _remove_abandoned(parent: Path) -> None:
    """Scratch space is left only where the keeper was killed too. `results` is made once the lock is held."""
    for results in parent.glob(f"{_PREFIX}*/results"):
        with contextlib.suppress(OSError):
            if results.stat().st_uid == os.getuid():
                os.close(_claim(results.parent))
                remove(results.parent)
