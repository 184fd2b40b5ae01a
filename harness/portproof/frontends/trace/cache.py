"""The cache of traces.

An entry is a folder with a trace and a manifest of all that the reference read. It is filled elsewhere and
renamed into place, and counts only once its manifest is whole, so parallel runs need no lock and a kill does no harm.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

import portproof_shared
import portproof_worker
from portproof.errors import UserError
from portproof_shared import fingerprint

DEFAULT_LIMIT_GB = 10.0
_MANIFEST = "manifest.json"
_VERSIONS_KEPT = 3  # of one job, so that undoing an edit or switching branch costs nothing
_ABANDONED_AFTER = 24 * 3600
_VARIABLES_THAT_MATTER = ("TF_", "KERAS_", "XLA_", "ONEDNN_", "DNNL_", "OMP_", "PYTHONPATH", "PYENV_VERSION")


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    size: int
    used: float

    @property
    def trace(self) -> Path:
        return self.path / fingerprint.TRACE

    def manifest(self) -> dict[str, Any]:
        """Empty if it is gone or damaged."""
        try:
            return json.loads((self.path / _MANIFEST).read_bytes())
        except (OSError, ValueError):
            return {}

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def folder() -> Path:
    return Path(os.environ.get("PORTPROOF_CACHE") or platformdirs.user_cache_dir("portproof")).expanduser().absolute()


def limit() -> int:
    """In bytes."""
    text = os.environ.get("PORTPROOF_CACHE_GB", DEFAULT_LIMIT_GB)
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError) as error:
        raise UserError(f"PORTPROOF_CACHE_GB is {text!r}; set it to a number of gigabytes.") from error


def key(job: Mapping[str, Any], python: str, environment: Mapping[str, str]) -> str:
    """Covers what is known before the run; the manifest covers what the run turns out to read."""
    packages = (portproof_shared, portproof_worker)
    worker = sorted(file for package in packages for file in Path(package.__path__[0]).rglob("*.py"))
    return fingerprint.text_digest(
        [
            json.dumps(job, sort_keys=True),
            [fingerprint.digest(str(file)) for file in worker],
            [python, os.path.realpath(python), os.path.getsize(python)],
            sorted(item for item in environment.items() if item[0].startswith(_VARIABLES_THAT_MATTER)),
        ]
    )[:32]


def entries(key: str = "*") -> list[CacheEntry]:
    """Most recently used first."""
    found = []
    for path in (folder() / "traces").glob(f"{key}-*"):
        with contextlib.suppress(OSError):  # another run may be evicting it
            found.append(CacheEntry(path, sum(file.stat().st_size for file in path.iterdir()), path.stat().st_mtime))
    return sorted(found, key=lambda entry: -entry.used)


def fresh_entries(key: str, environment: Mapping[str, str]) -> Iterator[CacheEntry]:
    for entry in entries(key):
        if _holds(entry.manifest(), environment):
            with contextlib.suppress(OSError):
                os.utime(entry.path)
            yield entry


def new_scratch(cached: bool) -> Path:
    """A folder for the worker: beside the entries if it may become one, and if that can be written."""
    for parent in [folder() / "recording"] * cached + [None]:
        try:
            if parent is not None:
                parent.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="portproof-", dir=parent))
        except OSError as error:
            problem = error
    raise UserError(f"Can't make a folder for the reference's trace: {problem}. Free some space, or set TMPDIR.")


def take(key: str, scratch: Path) -> CacheEntry | None:
    """Turn a scratch folder into an entry, not yet in use. A cache that can't be written only costs time."""
    with contextlib.suppress(OSError):
        for file in scratch.iterdir():
            if file.name != fingerprint.TRACE:
                file.unlink()
        if (size := (scratch / fingerprint.TRACE).stat().st_size) <= limit():
            (folder() / "traces").mkdir(exist_ok=True)
            return CacheEntry(scratch.rename(folder() / "traces" / f"{key}-{uuid.uuid4().hex[:8]}"), size, time.time())
    return None


def publish(entry: CacheEntry, manifest: Mapping[str, Any]) -> None:
    with contextlib.suppress(OSError):
        (entry.path / _MANIFEST).write_text(json.dumps(manifest))
        _evict(entry.path.name.partition("-")[0])


def clear() -> None:
    for entry in entries():
        entry.remove()
    _remove_abandoned()


def _evict(key: str) -> None:
    for entry in entries(key)[_VERSIONS_KEPT:]:
        entry.remove()
    room = limit()
    for entry in entries():
        if entry.size > room:
            entry.remove()
        else:
            room -= entry.size
    _remove_abandoned()


def _remove_abandoned() -> None:
    for scratch in (folder() / "recording").glob("portproof-*"):
        with contextlib.suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(scratch)


def _holds(manifest: Mapping[str, Any], environment: Mapping[str, str]) -> bool:
    try:
        return (
            all(fingerprint.text_digest(environment.get(name)) == was for name, was in manifest["variables"].items())
            and all(fingerprint.listing(path) == was for path, was in manifest["listings"].items())
            and all(
                (stamp is not None and fingerprint.stamp(path) == stamp) or fingerprint.digest(path) == digest
                for path, (stamp, digest) in manifest["files"].items()
            )
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        return False
