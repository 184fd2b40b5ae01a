"""portproof record"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from portproof.app.cli.shared import PATH, options_from, progress, reference_options
from portproof.errors import UserError


@click.command("record", short_help="Store the reference's trace, for a gate with no TensorFlow.")
@click.argument("folder", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE", help="Where to store the trace.")
@reference_options
def command(folder: Path, output: Path, **given: Any) -> None:
    """Record FOLDER's reference. `portproof compare FOLDER --trace FILE` then needs no TensorFlow."""
    from portproof.atomic import refuse_foreign, replacing
    from portproof.frontends.trace.launch import start
    from portproof.project.project import Project
    from portproof.report.text import as_line, as_text, size_text

    refuse_foreign(output, "a trace", "portproof trace\r?\n")
    if output.exists() and not output.is_file():
        raise UserError(f"Can't store a trace in {output}: it is not a file.")
    project = Project.from_folder(folder)
    if project.reference.framework == "torch":
        raise UserError("This reference is a PyTorch model, which needs no trace: `portproof compare` runs it itself.")
    with progress(project.name) as show:
        show("Recording the reference")
        trace = start(project, options_from(**given)).result()
    with replacing(output) as draft, draft.open("wb") as stream:
        trace.copy_to(stream)
    click.echo(f"Recorded {as_line(project.name)} in {as_line(str(output))} ({size_text(trace.size)}).")
    for section, failure in trace.failures().items():
        click.echo(f"warning: `{section}` could not be recorded, so its check will be incomplete.", err=True)
        click.echo(as_text(failure), err=True)
