"""The process that owns a sandboxed command. However the caller ends, it ends the command's processes and clears up.

caller ── keeper ── supervisor (shares the command's view of the files) ── command ── its children
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import select
import signal
import socket
import subprocess
from pathlib import Path
from typing import Any, NoReturn

from portproof.sandbox import kernel, remove
from portproof.sandbox.mirror import Mirror
from portproof.sandbox.overlay import Overlay
from portproof.sandbox.view import Refused, View

_VIEWS = {"overlay": Overlay, "mirror": Mirror, "unprotected": View}


def main(descriptor: int) -> None:
    caller = socket.socket(fileno=descriptor)
    job = json.loads(caller.makefile().readline())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    kernel.adopt_orphans()
    try:
        reasons = []
        for method in job["methods"]:
            answer = _attempt(method, job, caller)
            if "unavailable" not in answer:
                break
            reasons.append(f"{method}: {answer['unavailable']}")
            answer = {"unavailable": "; ".join(reasons)}
            remove(Path(job["scratch"], "root"))
        caller.sendall(json.dumps(answer).encode() + b"\n")
        while caller.recv(16):  # the caller is reading the results
            pass
    except (OSError, KeyboardInterrupt):
        pass
    finally:
        remove(Path(job["scratch"]))


def _attempt(method: str, job: dict[str, Any], caller: socket.socket) -> dict[str, Any]:
    """In a process of its own, since a namespace can't be left."""
    answers, theirs = socket.socketpair()
    if not os.fork():
        caller.close()
        _answer(method, job, theirs)
    theirs.close()
    try:
        ready, _, _ = select.select([answers, caller], [], [])
        return dict(json.loads(answers.makefile().readline() or "{}")) if answers in ready else {}
    finally:
        _end_descendants()
        Mirror.clear_shared_memory(Path(job["scratch"]))


def _answer(method: str, job: dict[str, Any], keeper: socket.socket) -> NoReturn:
    try:
        kernel.die_with_parent()
        kernel.adopt_orphans()
        view = _VIEWS[method](job["command"], job["cwd"], job["env"], job["folders"], Path(job["scratch"]))
        try:
            answer = _supervise(view)
        except Refused as refusal:
            answer = {"refused": refusal.path, "reason": refusal.reason}
        except Exception as error:
            answer = {"failed": str(error)}
        keeper.sendall(json.dumps(answer).encode() + b"\n")
    finally:
        os._exit(0)


def _supervise(view: View) -> dict[str, Any]:
    ours, theirs = socket.socketpair()
    try:
        view.build()
    except OSError as error:
        return {"unavailable": str(error)}
    try:
        confine = functools.partial(_confine, view, theirs)
        process = subprocess.Popen(view.command, cwd=view.cwd, env=view.env, preexec_fn=confine)
    except subprocess.SubprocessError:
        return {"unavailable": "system calls can't be filtered"}
    ended, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    listeners = socket.recv_fds(ours, 1, 1)[1]
    try:
        while process.poll() is None:
            for ready in select.select([ended, *listeners], [], [])[0]:
                if ready == ended:
                    os.read(ended, 4096)
                else:
                    kernel.serve(ready, view.answer)
    finally:
        process.kill()  # while a refused call still waits, so that the script can't carry on
    return {"status": process.returncode}


def _confine(view: View, supervisor: socket.socket) -> None:
    kernel.die_with_parent()
    socket.send_fds(supervisor, [b"."], view.confine())


def _end_descendants() -> None:
    """Each death hands the keeper the next generation."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for status in Path("/proc").glob("[0-9]*/stat"):
                with contextlib.suppress(OSError):
                    if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(status.parent.name), signal.SIGKILL)
            os.wait()
