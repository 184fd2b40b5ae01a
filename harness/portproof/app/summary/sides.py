"""Summarising a folder's two sides, or one model or checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from portproof.app.session import imported
from portproof.app.summary.table import Summary
from portproof.errors import UserError
from portproof.frontends.trace.launch import start
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.project.source import Source


def of_folder(folder: Path, options: Options) -> Iterator[Summary | UserError]:
    """A side that can't be built does not hide the other."""
    project = Project.from_folder(folder)
    project = project.trusting_model_code() if options.trust_model_code else project
    inputs = project.input_specs()
    for source in (project.reference, project.port):
        try:
            summary = _of_side(project, source, inputs, options)
        except UserError as error:
            yield error
        else:
            inputs = inputs or summary.inputs
            yield summary


def of_model(text: str, inputs: Sequence[str], checkpoint: str | None, options: Options) -> Summary:
    project = Project.from_specs(text, text, inputs, {"reference": {"checkpoint": checkpoint}})
    project = project.trusting_model_code() if options.trust_model_code else project
    if checkpoint and project.reference.framework == "torch":
        project = replace(project, reference=replace(project.reference, weights=Path(checkpoint).absolute()))
    return _of_side(project, project.reference, project.input_specs(), options)


def _of_side(project: Project, source: Source, inputs: list[dict], options: Options) -> Summary:
    options.progress(f"Building {source.label}")
    if source.onnx:
        project, _ = imported(project, options)
        source, inputs = project.reference, project.input_specs()
    if source.framework == "torch":
        from portproof.app.summary.pytorch import summarise

        return summarise(project, source, inputs, options.seed)
    return Summary.from_plain(source.label, start(project, options, summary=True).result().section("summary"))
