"""The job that the worker is given: everything that a trace depends on, and nothing of the port."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from portproof.errors import UserError
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.project.spelling import locate


def make_job(project: Project, options: Options) -> dict[str, Any]:
    """Plain data, with absolute paths. `settings` is the part that a stored trace is held to."""
    settings = project.settings
    checkpoint = settings.reference.checkpoint
    inputs, targets = project.input_specs(), project.target_specs()
    samples = [str(path) for path in project.sample_files()]
    depends = [str(path) for path in project.matching(settings.reference.depends)]
    return {
        "folder": str(project.folder),
        "reference": project.reference.description(),
        "inputs": inputs,  # specs for batches.make_batch; empty if the model is to declare them
        "targets": targets,
        "checks": list(options.checks),
        "seed": options.seed,
        "export": options.export,
        "steps": settings.train.steps,
        "watch": settings.train.watch,
        "total_steps": settings.train.total_steps,
        "checkpoint": checkpoint and os.path.normpath(locate(project.folder, checkpoint)),
        "samples": samples,
        "live": project.reference.live is not None,
        "trust_model_code": options.trust_model_code,
        "files": [os.path.normpath(spec["file"]) for spec in inputs + targets if spec["file"]] + samples + depends,
        "settings": {
            "inputs": [_portable(spec, project.folder) for spec in inputs],
            "targets": [_portable(spec, project.folder) for spec in targets],
            "train.steps": settings.train.steps,
            "train.total_steps": settings.train.total_steps,
            "reference.checkpoint": checkpoint and relative(project.folder / checkpoint, project.folder),
            "reference.depends": list(settings.reference.depends),
            "samples": list(settings.samples),
            "train.watch": settings.train.watch,
            "reference.path": list(project.reference.roots),
            "reference.args": list(project.reference.words),
            "--seed": options.seed,
        },
    }


def require_files(project: Project, job: dict[str, Any]) -> None:
    """Refuse at once what the worker would find out only after importing TensorFlow."""
    file = project.reference.file
    if file is not None and not file.is_file() and project.reference.words:
        raise UserError(f"There is no script {file.name} in {file.parent}.")
    if file is not None and not file.is_file():
        raise UserError(
            f"There is no {file.name} in {file.parent}. Write one that defines build() "
            "(`portproof init` scaffolds it), or compare against a stored trace with --trace FILE."
        )
    for spec in job["inputs"] + job["targets"]:
        if spec["file"] and not os.path.isfile(spec["file"]):
            raise UserError(f"The file for `{spec['name']}`, {relative(spec['file'], project.folder)}, does not exist.")


def relative(path: str | Path, folder: Path) -> str:
    return os.path.relpath(path, folder).replace(os.sep, "/")


def _portable(spec: dict[str, Any], folder: Path) -> dict[str, Any]:
    return {**spec, "file": spec["file"] and relative(spec["file"], folder)}
