"""The port's files with edits, held in memory. Python runs them in place of what is on disk."""

from __future__ import annotations

import contextlib
import difflib
import io
import linecache
import os
import shutil
import tokenize
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from portproof import atomic
from portproof.errors import UserError
from portproof.source.edits import Edit, EditError, Move
from portproof_shared.ownership import short_name
from portproof_shared.surroundings import SourceLoader


@dataclass(frozen=True)
class Draft:
    folder: Path
    may_edit: Callable[[str], bool] | None  # None once it is finished
    texts: Mapping[str, str] = field(default_factory=dict)  # of the edited files, by path
    stored: dict[str, bytes] = field(default_factory=dict)  # each file as first read; shared with later drafts

    def text(self, path: str) -> str:
        if path not in self.stored:
            self.stored[path] = Path(path).read_bytes()
        return self.texts[path] if path in self.texts else self.stored[path].decode(self._encoding(path))

    @property
    def key(self) -> frozenset[tuple[str, str]]:
        return frozenset(self.texts.items())

    def _encoding(self, path: str) -> str:
        return tokenize.detect_encoding(io.BytesIO(self.stored[path]).readline)[0]

    def edited(self, edits: Sequence[Edit]) -> Draft:
        """Raises EditError."""
        from portproof.source.rewriting import rewritten  # LibCST is slow to import, and a passing port needs none

        texts = dict(self.texts)
        for path in dict.fromkeys(edit.at.file for edit in edits):
            own = [edit for edit in edits if edit.at.file == path]
            if not (self.may_edit and self.may_edit(path)) or any(
                isinstance(edit, Move) and edit.to.file != path for edit in own
            ):
                raise EditError(f"{path} is not the port's own")
            try:
                texts[path] = rewritten(self.text(path), own)
                if texts[path].encode(self._encoding(path)) == self.stored[path]:
                    del texts[path]
            except (OSError, SyntaxError, UnicodeError) as problem:
                raise EditError(str(problem)) from problem
        return replace(self, texts=texts)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        before = dict(SourceLoader.drafts)
        try:
            _put_in_force(self.texts)
            yield
        finally:
            _put_in_force(before)

    def diff(self, earlier: Draft | None = None, context: int = 3) -> str:
        """From an earlier draft, or from what is on disk."""
        return "".join(self._diff(path, earlier or replace(self, texts={}), context) for path in sorted(self.texts))

    def patch(self) -> bytes:
        """The diff in each file's own encoding, for `patch -p1` and `git apply`."""
        parts = ((self._diff(path, replace(self, texts={}), 3), self._encoding(path)) for path in sorted(self.texts))
        return b"".join(diff.encode(encoding.removesuffix("-sig")) for diff, encoding in parts)

    def _diff(self, path: str, earlier: Draft, context: int) -> str:
        name = os.path.relpath(path, self.folder).replace(os.sep, "/")
        old, new = (io.StringIO(draft.text(path), newline="").readlines() for draft in (earlier, self))
        lines = difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", n=context)
        return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)

    def write(self) -> None:
        """Each file is replaced whole. If anyone else has changed one, none is."""
        with contextlib.ExitStack() as renames:
            for path, text in self.texts.items():
                new = renames.enter_context(atomic.replacing(Path(path)))
                new.write_bytes(text.encode(self._encoding(path)))
                shutil.copymode(path, new)
            for path in self.texts:
                if Path(path).read_bytes() != self.stored[path]:
                    name = short_name(path, str(self.folder))
                    raise UserError(f"{name} changed while it was being mended, so nothing was written. Run again.")


def _put_in_force(texts: Mapping[str, str]) -> None:
    for path in SourceLoader.drafts:
        linecache.cache.pop(path, None)
    SourceLoader.drafts.clear()
    SourceLoader.drafts.update(texts)
    for path, text in texts.items():
        # An entry with no time is never checked against the disk.
        linecache.cache[path] = len(text), None, io.StringIO(text, newline=None).readlines(), path
