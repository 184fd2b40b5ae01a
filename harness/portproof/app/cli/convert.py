"""portproof convert"""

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
)
from portproof.errors import UserError


@click.command("convert", short_help="Make a verified first draft of a port, through ONNX.")
@click.argument("thing", metavar="FOLDER | REFERENCE")
@click.option("-o", "--output", type=PATH, required=True, metavar="NEW_FOLDER", help="Where to write the draft.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier draft's own files, with any edits to them.")
@click.option("--json", type=PATH, metavar="FILE", help="Write the report as JSON.")
@input_option
@reference_options
def command(thing: str, output: Path, overwrite: bool, json: Path | None, inputs: tuple[str, ...], **given: Any) -> int:
    """Take FOLDER's reference through ONNX, and write it as PyTorch source with its weights. For inference only.

    With no folder, REFERENCE is module:callable, file.py:callable, a saved model or an .onnx file.
    NEW_FOLDER is written only if the draft agrees with the reference.
    """
    from portproof.atomic import refuse_unwritable
    from portproof.onnx.extra import require_onnx
    from portproof.project.project import Project
    from portproof.report.assemble import failed
    from portproof.report.outputs import Outputs
    from portproof.report.text import as_line

    if inputs and not names_a_side(thing):
        raise click.UsageError("--input goes with REFERENCE. A folder has port.toml.")
    outputs = Outputs(json=json)
    outputs.check()
    try:
        refuse_unwritable(output, folder=True, overwrite=overwrite)
        project = Project.from_specs(thing, thing, inputs) if names_a_side(thing) else Project.from_folder(thing)
        if project.reference.framework == "torch" and not project.reference.onnx:
            raise UserError("This reference is a PyTorch model already, so there is nothing to convert.")
        require_onnx(from_tensorflow=not project.reference.onnx)
        with progress(project.name) as show:
            from portproof.app.convert.draft import convert
            from portproof.onnx.folder import refuse_others

            refuse_others(output)
            options = options_from(progress=show, **given)
            report = convert(project.trusting_model_code() if options.trust_model_code else project, output, options)
    except Exception as error:
        report = failed(output.name, problem_text(error))
    status = publish([report], outputs)
    click.echo(f"\nWrote {as_line(str(output))}: start with port.py." if report else "\nNothing was written.")
    return status
