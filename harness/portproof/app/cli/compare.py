"""portproof compare"""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from portproof.report.outputs import Outputs

_VIEWS = ("json", "html", "markdown", "junit", "tensorboard")


@click.command("compare", short_help="Run every check on a port, and report.")
@click.argument("things", nargs=-1, required=True, metavar="FOLDER... | REFERENCE PORT")
@click.option("--scripts", is_flag=True, help="REFERENCE and PORT are training scripts, each with its arguments.")
@click.option("--checks", metavar="NAME,NAME", help="Run only these checks.")
@click.option("--partial", is_flag=True, help="Check an unfinished port as far as it goes. Never a pass.")
@report_options
@click.option("--tensorboard", type=PATH, metavar="DIR", help="Write histograms and scalars for TensorBoard.")
@trace_option
@click.option("--locked", is_flag=True, help="Gate against each folder's portproof.lock; needs no TensorFlow.")
@click.option("--watch", is_flag=True, help="Stay running, and report again on every save.")
@reference_options
@device_option
@input_option
@click.option("--checkpoint", metavar="PATH", help="Restored into the reference, with no folder.")
@click.option("--port-weights", metavar="FILE", help="Loaded into the port, with no folder.")
def command(
    things: tuple[str, ...],
    scripts: bool,
    inputs: tuple[str, ...],
    checkpoint: str | None,
    port_weights: str | None,
    verbose: bool,
    watch: bool,
    **given: Any,
) -> int:
    """Run every check on each FOLDER, which holds reference.py, port.py and port.toml.

    With no folder, REFERENCE and PORT are each module:callable, file.py:callable or a saved model:

    \b
        portproof compare my_port
        portproof compare model.keras net.py:Net --input x=2,32,32,3
        portproof compare --scripts "train_tf.py --data small.npz" "train_torch.py small.npz"
    """
    from portproof.project.project import Project
    from portproof.report.outputs import Outputs

    if scripts and (len(things) != 2 or inputs or checkpoint or port_weights):
        raise click.UsageError(
            '--scripts takes two command lines, each in quotes: "train_tf.py ARGS" "train_torch.py ARGS".'
        )
    two_sides = scripts or (len(things) == 2 and any(map(names_a_side, things)))
    if not two_sides and (inputs or checkpoint or port_weights):
        raise click.UsageError(
            "--input, --checkpoint and --port-weights go with REFERENCE PORT. A folder has port.toml."
        )
    if not two_sides and len(things) > 1 and given["trace"] is not None:
        raise click.UsageError("A trace is of one reference, so --trace goes with one folder.")
    if given["locked"] and (two_sides or given["trace"] is not None):
        raise click.UsageError("--locked goes with folders, and in place of --trace.")
    if watch and (two_sides or len(things) > 1):
        raise click.UsageError("--watch goes with one folder.")
    outputs = Outputs(**{view: given.pop(view) for view in _VIEWS})
    outputs.check()
    given["pictures"] = outputs.pictures
    if watch:
        _watch(Path(os.path.abspath(things[0])), outputs, verbose, given)
    if scripts:
        reports = [report_on(things[1], partial(Project.from_scripts, *things), **given)]
    elif two_sides:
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


def _watch(folder: Path, outputs: Outputs, verbose: bool, given: dict[str, Any]) -> None:
    """Until Ctrl-C."""
    from portproof.app.watch import news, reports
    from portproof.project.project import Project
    from portproof.report.text import as_line

    if not folder.is_dir():
        raise click.UsageError(f"--watch needs a port's folder, and there is none at {folder}.")
    earlier = None
    run = partial(report_on, folder.name, partial(Project.from_folder, folder), **given)
    for report in reports(run, folder.name, folder):
        publish([report], outputs, verbose)
        click.echo("\n".join(["", *map(as_line, news(earlier, report)), "Watching for changes. Ctrl-C ends it.", ""]))
        earlier = earlier if report.problem else report
