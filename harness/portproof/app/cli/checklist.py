"""portproof checklist"""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from portproof.app.cli.shared import PATH, device_option, publish, reference_options, report_on, trace_option


@click.command("checklist", short_help="Show where a port stands, and what to do next.")
@click.argument("folder", type=PATH)
@click.option("--partial", is_flag=True, help="Check an unfinished port as far as it goes.")
@click.option("--strict", is_flag=True, help="Count warnings as failures.")
@click.option("--json", type=PATH, metavar="FILE", help="Write the whole report as JSON.")
@trace_option
@reference_options
@device_option
def command(folder: Path, json: Path | None, **given: Any) -> int:
    """Run every check on FOLDER, and list the porting steps: each done, failed or unchecked.

    The exit status is that of `portproof compare`.
    """
    from portproof.project.project import Project
    from portproof.report.outputs import Outputs

    outputs = Outputs(json=json)
    outputs.check()
    report = report_on(Path(os.path.abspath(folder)).name, partial(Project.from_folder, folder), **given)
    return publish([report], outputs, as_checklist=True)
