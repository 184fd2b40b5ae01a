"""portproof lock"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from portproof.app.cli.shared import PATH, options_from, progress, publish, reference_options


@click.command("lock", short_help="After a pass, write a small file that gates the port with no TensorFlow.")
@click.argument("folder", type=PATH)
@reference_options
def command(folder: Path, **given: Any) -> int:
    """Run every check on FOLDER. If they pass, write FOLDER/portproof.lock, for `portproof compare --locked`."""
    from portproof.app.lock import SMALL, write_lock
    from portproof.frontends.trace.lock import NAME
    from portproof.project.project import Project
    from portproof.report.outputs import Outputs
    from portproof.report.text import as_line, size_text

    project = Project.from_folder(folder)
    with progress(project.name) as show:
        written = write_lock(project, options_from(progress=show, **given))
    status = publish([written.report], Outputs())
    if not written.size:
        click.echo("\nNo lock was written: the port must pass first.")
        return status
    click.echo(f"\nWrote {as_line(str(folder / NAME))} ({size_text(written.size)}). Commit it.")
    for each in written.not_held:
        click.echo(as_line(f"It does not hold: {each.subject} ({each.check})."))
    if written.size > SMALL:
        click.echo("It is large because frozen weights, outputs, noise, input files and samples are kept whole.")
    return status
