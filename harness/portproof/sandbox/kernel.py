"""The Linux calls that Python lacks: mounts, Landlock, and seccomp's notice of a call that is about to be made."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import struct
from collections.abc import Callable, Iterator
from typing import Literal

# "overwrite" and "edit" open a file, without and with its contents; "replace" is the target of a rename.
Change = Literal["create", "overwrite", "edit", "attributes", "move", "replace", "remove"]
FOLLOW_LINKS = ("overwrite", "edit", "attributes")

libc = ctypes.CDLL(None, use_errno=True)
_HERE = -100  # AT_FDCWD
_MACHINE = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# The calls' numbers on each machine, and their arguments: a folder's descriptor `d`, a path `p`, a file's descriptor
# `f`, open's flags `o`, or `_`. Then what happens to each path.
_CALLS: list[tuple[tuple[list[int], list[int]], str, tuple[Change, ...]]] = [
    (([2], []), "po", ("edit",)),  # open
    (([257], [56]), "dpo", ("edit",)),  # openat
    (([85], []), "p", ("overwrite",)),  # creat
    (([76], [45]), "p", ("edit",)),  # truncate
    (([83, 133], []), "p", ("create",)),  # mkdir, mknod
    (([258, 259], [34, 33]), "dp", ("create",)),
    (([88], []), "_p", ("create",)),  # symlink
    (([266], [36]), "_dp", ("create",)),
    (([86], []), "pp", ("attributes", "create")),  # link
    (([265], [37]), "dpdp", ("attributes", "create")),
    (([82], []), "pp", ("move", "replace")),  # rename
    (([264, 316], [38, 276]), "dpdp", ("move", "replace")),
    (([84, 87], []), "p", ("remove",)),  # rmdir, unlink
    (([263], [35]), "dp", ("remove",)),
    # chmod, chown, utime, setxattr and removexattr, which Landlock does not govern
    (([90, 92, 94, 132, 235, 188, 189, 197, 198], [5, 6, 14, 15]), "p", ("attributes",)),
    (([260, 261, 268, 280, 452, 463, 466], [53, 54, 88, 452, 463, 466]), "dp", ("attributes",)),
    (([91, 93, 190, 199], [7, 16, 52, 55]), "f", ("attributes",)),
]
_WATCHED = {number: (layout, changes) for numbers, layout, changes in _CALLS for number in numbers[_MACHINE or 0]}


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _call(number: int, *arguments: int | bytes | None) -> int:
    return checked(libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _prctl(option: int, value: int) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def die_with_parent() -> None:
    _prctl(1, signal.SIGKILL)


def adopt_orphans() -> None:
    _prctl(36, 1)


def mount(source: str, target: str, kind: str = "", options: str = "", flags: int = 0) -> None:
    checked(libc.mount(*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode()))


def unmount(target: str) -> None:
    checked(libc.umount2(os.fsencode(target), 2))  # MNT_DETACH


def make_read_only(target: str) -> None:
    """With all mounts below it. If that fails, it is unmounted."""
    try:
        _call(442, _HERE, os.fsencode(target), 0x8000, struct.pack("4Q", 1, 0, 0, 0), 32)  # mount_setattr
    except OSError:
        unmount(target)
        raise


def exchange(first: str, second: str) -> None:
    _call((316, 276)[_machine()], _HERE, os.fsencode(first), _HERE, os.fsencode(second), 2)  # renameat2


def landlock_rules(folders: list[str], files: list[str]) -> int:
    """Rules that allow any change within `folders`, writing to the files that exist in `files`, and nothing else."""
    version = _call(444, None, 0, 1)
    write = 1 << 1 | (1 << 14 if version >= 3 else 0)  # and truncate
    everything = write | 0x1FF0 | (1 << 13 if version >= 2 else 0)  # remove and make; move between folders
    rules = _call(444, struct.pack("Q", everything), 8, 0)
    for path in filter(os.path.exists, [*folders, *files]):
        place = os.open(path, os.O_PATH)
        _call(445, rules, 1, struct.pack("=Qi", everything if path in folders else write, place), 0)
        os.close(place)
    return rules


def restrict(rules: int) -> None:
    _prctl(38, 1)  # no new privileges
    _call(446, rules, 0)


def _machine() -> int:
    if _MACHINE is None:
        raise OSError(f"the system calls of {os.uname().machine} are not known")
    return _MACHINE


def announce_changes() -> int:
    """From here on, each call that changes a path waits for `serve` on the descriptor that is returned."""
    load, equals, has_bits, end = 0x20, 0x15, 0x45, 0x06
    allow, announce, unknown = [(end, 0, 0, action) for action in (0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS)]
    program = [(load, 0, 0, 4), (equals, 1, 0, (0xC000003E, 0xC00000B7)[_machine()]), allow, (load, 0, 0, 0)]
    program += [(equals, 0, 1, 437), unknown]  # openat2 hides its flags; callers fall back on openat
    for number, (layout, _) in _WATCHED.items():
        body = [announce]
        if "o" in layout:  # reading costs nothing
            body = [(load, 0, 0, 16 + 8 * layout.index("o")), (has_bits, 0, 1, _WRITING), announce, allow]
        program += [(equals, 0, len(body), number), *body]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in [*program, allow]))
    header = struct.pack("HP", len(program) + 1, ctypes.addressof(code))
    _prctl(38, 1)
    seccomp, listener, uninterrupted = (317, 277)[_machine()], 1 << 3, 1 << 5
    with contextlib.suppress(OSError):  # before Linux 5.19
        return _call(seccomp, 1, listener | uninterrupted, header)
    return _call(seccomp, 1, listener, header)


def serve(listener: int, answer: Callable[[dict[Change, str]], bool]) -> None:
    """Show one waiting call's paths to `answer`, which lets it go ahead, does it itself (False), or fails it."""
    notice = bytearray(80)
    try:
        fcntl.ioctl(listener, 0xC0502100, notice)
    except OSError:  # its process has gone
        return
    identity, process, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
    try:
        error, goes_ahead = 0, answer(dict(_changes(process, number, arguments)))
    except OSError as problem:
        error, goes_ahead = problem.errno or errno.EIO, False
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, 0xC0182101, struct.pack("QqiI", identity, 0, -error, goes_ahead))


def _changes(process: int, number: int, arguments: list[int]) -> Iterator[tuple[Change, str]]:
    layout, changes = _WATCHED[number]
    flags = arguments[layout.index("o")] if "o" in layout else 0
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        changes = ("attributes",)  # of the folder
    elif flags & os.O_CREAT and flags & os.O_EXCL:
        changes = ("create",)
    elif flags & os.O_TRUNC:
        changes = ("overwrite",)
    start, pending = "cwd", iter(changes)
    for kind, value in zip(layout, arguments, strict=False):
        if kind in "df":
            descriptor = ctypes.c_int(value).value
            start = "cwd" if descriptor == _HERE else f"fd/{descriptor}"
        if kind in "pf":
            path = _text_at(process, value) if kind == "p" and value else ""
            path = os.path.join(f"/proc/{process}/{start}", path).rstrip("/") or "/"
            for own, theirs in ("/proc/self/", ""), ("/proc/thread-self/", ""), ("/dev/fd/", "fd/"):
                path = f"/proc/{process}/{theirs}{path[len(own) :]}" if path.startswith(own) else path
            yield next(pending), path


def _text_at(process: int, address: int) -> str:
    memory = os.open(f"/proc/{process}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, 4096, address).partition(b"\0")[0])
    finally:
        os.close(memory)
