"""Running portproof on a generated pair, in this process, and marking its answer."""

from __future__ import annotations

import importlib.util
import tomllib
from pathlib import Path
from types import ModuleType

import portproof
from pairs.generate import Pair
from portproof.app import session
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report.report import Report


def load(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compare(pair: Pair, folder: Path) -> Report:
    """Through live models, so that TensorFlow is imported once for any number of pairs."""
    pair.write(folder)
    settings = tomllib.loads(pair.files["port.toml"])
    return portproof.compare(load(folder / "reference.py"), load(folder / "port.py"), settings=settings)


def mark(pair: Pair, report: Report) -> str:
    """A correct pair is "clean" or a "false alarm"; a fault is "named", "misnamed", "not alone" or "missed"."""
    if report.verdict == "error":
        return "incomplete"
    if pair.fault is None:
        return "clean" if report.verdict == "pass" else "false alarm"
    causes = [finding.cause for finding in report.findings if finding.severity == "error"]
    if not causes:
        return "missed"
    if not set(causes) & set(pair.fault.causes):
        return "misnamed"
    return "named" if len(causes) == 1 else "not alone"


def is_repaired(pair: Pair, folder: Path) -> bool:
    """Whether `portproof fix` takes the pair to a pass. The port is read from its file, so that it can be edited."""
    pair.write(folder)
    settings = tomllib.loads(pair.files["port.toml"])
    project = Project.from_objects(load(folder / "reference.py"), folder / "port.py", table=settings)
    return session.repair(project, Options()).report.verdict == "pass"
