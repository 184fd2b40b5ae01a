"""Reading a trace. A damaged one is refused when it is opened, never misread."""

from __future__ import annotations

import json
import os
import re
import threading
import weakref
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from portproof.errors import UserError
from portproof.frontends.trace.sketch import Sketch
from portproof_shared.tracefile import END, FOLDER, FOOTER, FORMAT, HEADER, MAGIC

_CHUNK = 1 << 22
_IN_FOLDER = re.compile(rf'"{FOLDER}/((?:[^"\\]|\\.)*)"')


class DamagedTrace(UserError):
    """The file is not a whole trace of a format that this portproof reads."""


class Trace:
    """Holds its file open, so that the cache may drop it meanwhile."""

    def __init__(self, stream: BinaryIO, folder: Path, name: str = "The trace") -> None:
        self.folder = folder
        self._stream = stream
        self._name = name
        self._lock = threading.Lock()
        self._parsed: dict[str, Any] = {}
        self.close = weakref.finalize(self, stream.close)
        self.size = stream.seek(0, os.SEEK_END)
        self._index = self._verified_index()
        self.sketches: dict[str, Any] = (self.section("lock") or {}).get("sketches", {})  # in place of arrays

    @classmethod
    def open(cls, path: Path, folder: Path) -> Trace:
        """`folder` is the port's, which the paths in the trace are relative to."""
        try:
            stream = path.open("rb")
        except OSError as error:
            raise DamagedTrace(f"Can't read the trace {path}: {error.strerror}.") from error
        return cls(stream, folder, f"The trace {path}")

    def section(self, name: str) -> Any:
        """What the worker put under this name, or None. Paths in it are absolute, for this checkout."""
        if name not in self._parsed and name in self._index["sections"]:
            text = self._read(*self._index["sections"][name]).decode("ascii")
            self._parsed[name] = json.loads(_IN_FOLDER.sub(self._absolute, text))
        return self._parsed.get(name)

    def failures(self) -> dict[str, str]:
        """Why each section or pass that could not be recorded is missing."""
        sections = {name: self.section(name) for name in self._index["sections"] if "/" not in name}
        found = {name: part.get("failure") for name, part in sections.items() if isinstance(part, dict)}
        return {name: why for name, why in (found | sections.get("model", {}).get("failed", {})).items() if why}

    def has_array(self, key: str) -> bool:
        return key in self._index["arrays"] or key in self.sketches

    def array(self, key: str) -> np.ndarray:
        """A new array each time, which the caller may write to or hand to torch.from_numpy."""
        if key in self.sketches:
            return self.sketch(key).lookalike()
        entry = self._index["arrays"][key]
        array = np.empty(entry["shape"], entry["dtype"])
        if array.size:
            with self._lock:
                self._stream.seek(entry["offset"])
                read = self._stream.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
            if read != array.nbytes:
                raise DamagedTrace(f"{self._name} was cut short while it was being read. Run the command again.")
        return array

    def known(self, key: str) -> np.ndarray:
        """As `array`, with NaN for the elements that the file does not really hold."""
        return self.sketch(key).known() if key in self.sketches else self.array(key)

    def sketch(self, key: str) -> Sketch:
        return Sketch(**self.sketches[key], levels=self.array(f"levels/{key}"), samples=self.array(f"samples/{key}"))

    def array_keys(self) -> list[str]:
        return list(self._index["arrays"])

    def texts(self) -> dict[str, str]:
        """Each section's JSON as it is stored, with no path of this checkout."""
        return {name: self._read(*span).decode("ascii") for name, span in self._index["sections"].items()}

    def copy_to(self, target: BinaryIO) -> None:
        for offset in range(0, self.size, _CHUNK):
            target.write(self._read(offset, _CHUNK))

    def _absolute(self, match: re.Match[str]) -> str:
        return json.dumps(os.path.normpath(self.folder / json.loads(f'"{match.group(1)}"')))

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._stream.seek(offset)
            return self._stream.read(size)

    def _verified_index(self) -> dict[str, Any]:
        start = self._read(0, HEADER.size)
        if start.startswith(b"version https://git"):
            raise DamagedTrace(f"{self._name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        if start[: len(MAGIC)] != MAGIC[: len(start)]:
            raise self._refusal("is not a portproof trace, or was changed as if it were text")
        if self.size < HEADER.size + FOOTER.size:
            raise self._refusal("is truncated")
        _, version = HEADER.unpack(start)
        if version > FORMAT:
            raise DamagedTrace(
                f"{self._name} has format {version}, newer than the format {FORMAT} that this portproof reads. "
                "Upgrade portproof, or record the trace again with this one."
            )
        offset, stored, end = FOOTER.unpack(self._read(self.size - FOOTER.size, FOOTER.size))
        if end != END:
            raise self._refusal("is truncated")
        covered = self.size - len(END) - 4
        checksum = 0
        for position in range(0, covered, _CHUNK):
            checksum = zlib.crc32(self._read(position, min(_CHUNK, covered - position)), checksum)
        if checksum != stored:
            raise self._refusal("is corrupt: its checksum does not match")
        return json.loads(self._read(offset, self.size - FOOTER.size - offset))

    def _refusal(self, problem: str) -> DamagedTrace:
        return DamagedTrace(f"{self._name} {problem}. Make a new one with `portproof record FOLDER -o FILE`.")
