"""Comparing an example, or a port written out in a test, after some edits to its text."""

from __future__ import annotations

from collections.abc import Callable

import pytest

import portproof
from portproof import Report


@pytest.fixture
def edited(make_folder: Callable) -> Callable[..., Report]:
    """edited(files, (old, new), ...): each old text occurs in exactly one place, in whichever file."""

    def compare(files: dict[str, str], *edits: tuple[str, str], data: dict[str, bytes] | None = None) -> Report:
        for old, new in edits:
            assert sum(text.count(old) for text in files.values()) == 1, old
            files = {name: text.replace(old, new) for name, text in files.items()}
        folder = make_folder(files)
        for name, contents in (data or {}).items():
            (folder / name).write_bytes(contents)
        return portproof.compare(folder)

    return compare
