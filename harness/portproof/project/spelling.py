"""Helping with names that were nearly right."""

from __future__ import annotations

import difflib
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest known word or else all of them."""
    known = list(known)
    if near := difflib.get_close_matches(word, known, n=1):
        return f" Did you mean `{near[0]}`?"
    return f" The choices are: {', '.join(known)}."


def folded(name: str) -> str:
    """A file name without what Windows and macOS ignore: letter case, and how accents are encoded."""
    return unicodedata.normalize("NFC", name).casefold()


def locate(folder: Path, relative: str) -> Path:
    """The path as written if that exists; else the only one that a case-blind file system would take for it."""
    path = folder / os.path.expanduser(relative)
    if path.exists():
        return path
    found = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        if not (found / part).exists() and found.is_dir():
            alike = [entry.name for entry in found.iterdir() if folded(entry.name) == folded(part)]
            part = alike[0] if len(alike) == 1 else part
        found /= part
    return found
