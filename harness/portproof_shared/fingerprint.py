"""What both processes must compute alike to tell whether a trace is stale, and the files that they share."""

import hashlib
import os
import stat
from typing import Any, List, Optional

# In the worker's scratch folder.
JOB, TRACE, RESULT, PRINTED, LOG = "job.json", "trace", "result.json", "printed.txt", "log.txt"
PROGRESS = "progress"  # the number of steps that a training script has taken

_TEXT_SUFFIXES = (".py", ".json", ".txt", ".yaml", ".yml", ".toml", ".cfg", ".csv", ".pbtxt")
_CHUNK = 1 << 20


def digest(path: str) -> Optional[str]:
    """A file's SHA-256, "folder" for a folder, None for nothing. Git may change line ends, so text's don't count."""
    if os.path.isdir(path):
        return "folder"
    if not os.path.isfile(path):
        return None
    found = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            if path.endswith(_TEXT_SUFFIXES):
                found.update(file.read().replace(b"\r\n", b"\n"))
            for chunk in iter(lambda: file.read(_CHUNK), b""):
                found.update(chunk)
    except OSError:
        return "unreadable"
    return found.hexdigest()


def stamp(path: str) -> Optional[List[int]]:
    """Differs after any write to a file, so an equal stamp spares reading it."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def listing(folder: str) -> Optional[str]:
    try:
        return text_digest(sorted(set(os.listdir(folder)) - {"__pycache__"}))
    except OSError:
        return None


def text_digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode("ascii")).hexdigest()
