"""Writing a trace: one file of arrays and JSON, with no pickle.

header   MAGIC, format version
body     raw little-endian arrays and JSON sections, in the order written
index    JSON: where each of them is
footer   the index's offset, then the CRC-32 of every byte before the CRC itself, then END
"""

import json
import os
import re
import struct
import sys
import zlib
from typing import Any, BinaryIO, Dict, List, Match, Optional

import numpy as np

from portproof_shared.ownership import owner

FORMAT = 1
MAGIC = b"portproof trace\n"
END = b"\nend"
HEADER = struct.Struct("<16sI")
FOOTER = struct.Struct("<QI4s")
FOLDER = "<folder>"  # stands for the port's folder, so that a trace works wherever that is checked out

_ABSOLUTE_PATH = re.compile(r'(?<!\\)"(?:/|[A-Za-z]:\\\\)(?:[^"\\]|\\.)*"')


class TraceWriter:
    """Streams to a binary file, so that no array need be kept."""

    def __init__(self, stream: BinaryIO, folder: Optional[str] = None) -> None:
        self._stream = stream
        self._folder = folder
        self._offset = 0
        self._checksum = 0
        self._sections: Dict[str, List[int]] = {}
        self._arrays: Dict[str, Dict[str, Any]] = {}
        self._portable: Dict[str, str] = {}
        self._write(HEADER.pack(MAGIC, FORMAT))

    def put(self, section: str, content: Any) -> None:
        """Store JSON-ready data (NumPy scalars and arrays count), replacing any section of that name."""
        text = json.dumps(content, default=_plain, separators=(",", ":"))
        if self._folder is not None:
            text = _ABSOLUTE_PATH.sub(self._without_machine, text)
        self._sections[section] = [self._offset, len(text)]
        self._write(text.encode("ascii"))

    def add_array(self, key: str, array: Any) -> None:
        """Store an array of numbers or byte strings. Types that NumPy lacks (bfloat16) become float32."""
        array = np.asarray(array)
        if array.dtype.kind in "OU":
            array = np.array([_as_bytes(item) for item in array.flat], dtype="S").reshape(array.shape)
        elif array.dtype.kind not in "biufcS":
            array = array.astype(np.float32)
        array = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
        self._arrays[key] = {"offset": self._offset, "dtype": array.dtype.str, "shape": list(array.shape)}
        if array.size:
            self._write(array.reshape(-1).view(np.uint8).data)

    def has_array(self, key: str) -> bool:
        return key in self._arrays

    def finish(self) -> None:
        offset = self._offset
        self._write(json.dumps({"sections": self._sections, "arrays": self._arrays}).encode("ascii"))
        self._write(struct.pack("<Q", offset))
        self._stream.write(struct.pack("<I", self._checksum) + END)
        self._stream.flush()

    def _write(self, data: Any) -> None:
        self._stream.write(data)
        self._offset += len(data)
        self._checksum = zlib.crc32(data, self._checksum)

    def _without_machine(self, match: Match[str]) -> str:
        quoted = match.group()
        if quoted not in self._portable:
            self._portable[quoted] = json.dumps(portable_path(json.loads(quoted), self._folder or ""))
        return self._portable[quoted]


def portable_path(path: str, folder: str) -> str:
    """The user's files relative to FOLDER, the rest relative to their import root. Other text stays as it is."""
    if not os.path.isfile(path):
        return path
    if owner(path) == "user":
        return FOLDER + "/" + os.path.relpath(path, folder).replace(os.sep, "/")
    roots = [root for root in sys.path if root and path.startswith(root + os.sep)]
    inside = os.path.relpath(path, max(roots, key=len)) if roots else os.path.basename(path)
    return "site-packages/" + inside.replace(os.sep, "/")


def _plain(value: Any) -> Any:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    raise TypeError("{} can't be stored in a trace".format(type(value).__name__))


def _as_bytes(item: Any) -> bytes:
    return item if isinstance(item, bytes) else str(item).encode("utf-8")
