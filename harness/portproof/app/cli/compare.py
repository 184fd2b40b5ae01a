"""portproof compare"""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from portproof.app.cli.shared import (
    PATH,
    device_option,
    input_option,
    names_a_side,
    publish,
    reference_options,
    report_on,
    report_options,
    trace_option,
)

_VIEWS = ("json", "html", "markdown", "junit", "tensorboard")


@click.command("compare", short_help="Run every check on a port, and report.")
@click.argument("things", nargs=-1, required=True, metavar="FOLDER... | REFERENCE PORT")
@click.option("--checks", metavar="NAME,NAME", help="Run only these checks.")
@click.option("--partial", is_flag=True, help="Check an unfinished port as far as it goes. Never a pass.")
@report_options
@click.option("--tensorboard", type=PATH, metavar="DIR", help="Write histograms and scalars for TensorBoard.")
@trace_option
@reference_options
@device_option
@input_option
@click.option("--checkpoint", metavar="PATH", help="Restored into the reference, with no folder.")
@click.option("--port-weights", metavar="FILE", help="Loaded into the port, with no folder.")
def command(
    things: tuple[str, ...],
    inputs: tuple[str, ...],
    checkpoint: str | None,
    port_weights: str | None,
    verbose: bool,
    **given: Any,
) -> int:
    """Run every check on each FOLDER, which holds reference.py, port.py and port.toml.

    With no folder, REFERENCE and PORT are each module:callable, file.py:callable or a saved model:

    \b
        portproof compare my_port
        portproof compare model.keras net.py:Net --input x=2,32,32,3
    """
    from portproof.project.project import Project
    from portproof.report.outputs import Outputs

    two_sides = len(things) == 2 and any(map(names_a_side, things))
    if not two_sides and (inputs or checkpoint or port_weights):
        raise click.UsageError(
            "--input, --checkpoint and --port-weights go with REFERENCE PORT. A folder has port.toml."
        )
    if not two_sides and len(things) > 1 and given["trace"] is not None:
        raise click.UsageError("A trace is of one reference, so --trace goes with one folder.")
    outputs = Outputs(**{view: given.pop(view) for view in _VIEWS})
    outputs.check()
    given["pictures"] = outputs.pictures
    if two_sides:
        table = {"reference": {"checkpoint": checkpoint}, "port": {"weights": port_weights}}
        reports = [report_on(things[1], partial(Project.from_specs, things[0], things[1], inputs, table), **given)]
    else:
        names = [Path(os.path.abspath(folder)).name for folder in things]
        if len(set(names)) < len(names):
            names = list(things)
        reports = [
            replace(report_on(name, partial(Project.from_folder, folder), **given), name=name)
            for name, folder in zip(names, things, strict=True)
        ]
    return publish(reports, outputs, verbose)
