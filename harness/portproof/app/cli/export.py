"""portproof export"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from portproof.app.cli.shared import (
    PATH,
    input_option,
    names_a_side,
    options_from,
    problem_text,
    progress,
    publish,
    reference_options,
    trace_option,
)


@click.command("export", short_help="Write the reference's weights as the port's state_dict.")
@click.argument("things", nargs=-1, required=True, metavar="FOLDER | REFERENCE PORT")
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE", help="A .safetensors or .pt file.")
@click.option("--mapping", type=PATH, metavar="FILE", help="Also write where each tensor comes from, as a table.")
@click.option("--averaged", is_flag=True, help="Write the moving averages in place of the weights.")
@click.option("--optimizer", type=PATH, metavar="FILE", help="Also write the optimizer's state_dict, as a .pt file.")
@click.option("--force", is_flag=True, help="Write the weights even if the port diverges.")
@click.option("--overwrite", is_flag=True, help="Replace files that exist.")
@click.option("--json", type=PATH, metavar="FILE", help="Write the report as JSON.")
@input_option
@trace_option
@reference_options
def command(
    things: tuple[str, ...],
    output: Path,
    mapping: Path | None,
    averaged: bool,
    optimizer: Path | None,
    force: bool,
    overwrite: bool,
    json: Path | None,
    inputs: tuple[str, ...],
    **given: Any,
) -> int:
    """Convert the reference's real weights for the port, and prove the file on a fresh port.

    Nothing is written if the port diverges, unless --force is given.
    """
    from portproof.app.convert.export import export
    from portproof.app.convert.target import Destination
    from portproof.project.project import Project
    from portproof.report.assemble import failed
    from portproof.report.outputs import Outputs

    if len(things) > 2 or (len(things) == 2) != any(map(names_a_side, things)):
        raise click.UsageError("Name one folder, or a reference and a port.")
    if inputs and len(things) == 1:
        raise click.UsageError("--input goes with REFERENCE PORT. A folder has port.toml.")
    outputs, target = Outputs(json=json), Destination(output, mapping, force, overwrite, averaged, optimizer)
    outputs.check()
    try:
        target.check()
        project = Project.from_specs(things[0], things[1], inputs) if things[1:] else Project.from_folder(things[0])
        with progress(project.name) as show:
            report = export(project, target, options_from(progress=show, **given))
    except Exception as error:
        report = failed(things[-1], problem_text(error))
    return publish([report], outputs)
