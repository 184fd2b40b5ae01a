"""Port folders as pytest's files, and their checks as its tests."""

from __future__ import annotations

import functools
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from portproof.errors import UserError
from portproof.project.project import Project
from portproof.report.assemble import failed
from portproof.report.finding import CHECKS, SCRIPT_CHECKS
from portproof.report.report import Report
from portproof.report.terminal import check_text
from portproof.report.text import as_text


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Port | None:
    """port.toml stands for its folder. Where there is none, port.py does, if a reference lies beside it."""
    folder = file_path.parent
    is_alone = file_path.name == "port.py" and not (folder / "port.toml").exists()
    if file_path.name == "port.toml" or (
        is_alone and any([*folder.glob("reference.*"), *folder.glob("portproof.lock")])
    ):
        return Port.from_parent(parent, path=file_path)
    return None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    """A port's tests share one comparison, so they go to one worker."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log) if config.getoption("dist") == "load" else None


class Port(pytest.File):
    def collect(self) -> Iterator[Check]:
        return (Check.from_parent(self, name=check) for check in self.checks)

    @functools.cached_property
    def checks(self) -> tuple[str, ...]:
        try:
            return SCRIPT_CHECKS if Project.from_folder(self.path.parent).port.words else CHECKS
        except UserError as error:
            raise self.CollectError(as_text(str(error))) from error

    @functools.cached_property
    def report(self) -> Report:
        """From the command itself, so that neither pytest's filters nor other tests' imports change the verdict."""
        folder, options = self.path.parent, shlex.split(self.config.getoption("ports_args"))
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "report.json")
            command = [sys.executable, "-m", "portproof", "compare", str(folder), *options, "--json", str(file)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if not file.exists():
                return failed(folder.name, f"portproof ended with status {done.returncode}.\n{done.stderr}")
            return replace(Report.load(file), folder=folder)


class Check(pytest.Item):
    parent: Port

    def runtest(self) -> None:
        report = self.parent.report
        amiss = {check for check, status in report.checks.items() if status in ("fail", "incomplete")}
        if self.name in amiss:
            pytest.fail(check_text(report, self.name), pytrace=False)
        if not report and amiss.isdisjoint(self.parent.checks):  # only a pass may show as green
            pytest.fail(str(report), pytrace=False)
        if report.checks[self.name] == "skipped":
            pytest.skip(as_text(report.reasons[self.name]))
        self.add_report_section("call", "portproof", check_text(report, self.name))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.parent.name}: {self.name}"
