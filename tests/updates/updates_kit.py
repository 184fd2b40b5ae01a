"""Runs the real pipeline on a pair of sources, recording a TensorFlow reference in this process, once."""

from __future__ import annotations

import difflib
import textwrap
from dataclasses import dataclass
from pathlib import Path

from portproof.app import pipeline
from portproof.frontends.trace.job import make_job
from portproof.frontends.trace.launch import Pending, start
from portproof.frontends.trace.live import record_live
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report.finding import Finding
from portproof.report.report import Report

Edit = tuple[str, str]
CHECKS = ("architecture", "weights", "forward", "losses", "gradients", "updates")
SETTINGS = """
[inputs.x]
shape = [6, 4]

[targets.y]
shape = [6, 3]
"""


def edited(source: str, *edits: Edit) -> str:
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


@dataclass(frozen=True)
class Result:
    report: Report
    lines: set[int]  # those that the edits changed

    def of(self, severity: str) -> list[Finding]:
        return [finding for finding in self.report.findings if finding.severity == severity]

    @property
    def warnings(self) -> list[str]:
        return [finding.message for finding in self.of("warning") if finding.check == "updates"]

    def passes(self) -> None:
        assert self.report.verdict == "pass", str(self.report)
        assert self.report.checks["updates"] in ("pass", "warn"), str(self.report)

    def only_error(self, cause: str, located: bool = True) -> Finding:
        assert [finding.cause for finding in self.of("error")] == [cause], str(self.report)
        finding = self.of("error")[0]
        assert finding.confirmed and finding.fix, str(self.report)
        assert (finding.error_after_fix or 0) < 2e-3, str(self.report)
        assert not located or self.lines & {place.line for place in finding.where[:3]}, finding.where
        return finding


class Pair:
    def __init__(
        self, folder: Path, reference: str, port: str, settings: str = SETTINGS, python: str | None = None
    ) -> None:
        self._folder, self._port = folder, textwrap.dedent(port)
        self._options = Options(checks=CHECKS, reference_python=python)
        for name, text in {"reference.py": reference, "port.py": port, "port.toml": settings}.items():
            (folder / name).write_text(textwrap.dedent(text))
        project = Project.from_folder(folder)
        self._pending = None
        if project.reference.framework != "torch":
            job = make_job(project, self._options)
            trace = start(project, self._options).result() if python else record_live(project, job)
            self._pending = Pending(lambda: trace)

    def compare(self, *edits: Edit) -> Result:
        source = edited(self._port, *edits)
        (self._folder / "port.py").write_text(source)
        matcher = difflib.SequenceMatcher(None, self._port.splitlines(), source.splitlines(), autojunk=False)
        lines = {line + 1 for kind, _, _, a, b in matcher.get_opcodes() if kind != "equal" for line in range(a, b)}
        comparison = pipeline.prepare(Project.from_folder(self._folder), self._options, self._pending)
        return Result(pipeline.report_on(comparison), lines)


def keras_reference(optimizer: str, step: str = "", layer: str = "", package: str = "keras") -> str:
    """Two dense layers; `layer` holds more arguments for the first."""
    return f"""
import tensorflow as tf
import {package} as keras

schedules = keras.optimizers.schedules


def build():
    hidden = keras.layers.Dense(5, activation="tanh", {layer})
    model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dropout(0.25), keras.layers.Dense(3)])
    return model, {optimizer}


def losses(model, x, y):
    terms = {{"error": tf.reduce_mean(tf.square(model(x, training=True) - y))}}
    return dict(terms, penalty=tf.add_n(model.losses)) if model.losses else terms

{textwrap.dedent(step)}
"""


def port(optimizer: str, scheduler: str = "None", before: str = "pass", after: str = "pass") -> str:
    """The same network, with a step of its own that runs `before` and `after` around the optimizer's."""
    return f"""
import math

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.lr_scheduler import *


def build():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(0.25), nn.Linear(5, 3))
    params = list(model.parameters())
    optimizer = {optimizer}
    scheduler = {scheduler}
    return model, optimizer, scheduler


def losses(model, x, y):
    return {{"error": F.mse_loss(model(x), y)}}


def step(model, optimizer, scheduler, x, y):
    optimizer.zero_grad()
    loss = sum(losses(model, x, y).values())
    loss.backward()
    {before}
    optimizer.step()
    with torch.no_grad():
        {after}
    if scheduler: scheduler.step()
"""
