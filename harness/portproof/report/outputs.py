"""The files that a run was asked to write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from portproof.atomic import refuse_foreign, write_text
from portproof.errors import UserError
from portproof.report.report import Report

# What each view is called, and how its files begin.
_KINDS = {
    "json_file": ("a JSON report", r'\{\s*"format": ?\d+,\s*"verdict"'),
    "html": ("an HTML report", r"\s*<!doctype html>.* \N{MIDDLE DOT} portproof</title>"),
    "markdown": ("a Markdown report", r"# \W \d+ of \d+ ports passed\r?\n|## \W (PASS|FAIL|ERROR|INCOMPLETE): `"),
    "junit": ("a JUnit report", r'<\?xml[^>]*>\s*<testsuites name="portproof"'),
}


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    html: Path | None = None
    markdown: Path | None = None
    junit: Path | None = None
    tensorboard: Path | None = None

    @property
    def pictures(self) -> bool:
        """Whether a view was asked for that shows histograms and error maps."""
        return self.html is not None or self.tensorboard is not None

    def check(self) -> None:
        """Refuse what can't be written, before the long work starts."""
        paths = list(self._files().values())
        for view, path in self._files().items():
            refuse_foreign(path, *_KINDS[view])
        if len({path.resolve() for path in paths}) < len(paths):
            raise UserError("Two reports were given the same file. Give each a name of its own.")
        if self.tensorboard is not None:
            from portproof.report.tensorboard import refuse_unusable

            refuse_unusable(self.tensorboard)

    def write(self, reports: Sequence[Report]) -> None:
        for view, path in self._files().items():
            refuse_foreign(path, *_KINDS[view])  # again, since the run may have made it
            # Imported by name, so that a run pays only for the views that it writes.
            write_text(path, import_module(f"portproof.report.{view}").render(reports))
        if self.tensorboard is not None:
            from portproof.report.tensorboard import write_events

            write_events(reports, self.tensorboard)

    def _files(self) -> dict[str, Path]:
        views = {"json_file": self.json, "html": self.html, "markdown": self.markdown, "junit": self.junit}
        return {view: path for view, path in views.items() if path is not None}
