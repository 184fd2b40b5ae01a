"""portproof summary"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from portproof.app.cli.shared import PATH, input_option, options_from, progress, reference_options
from portproof.errors import UserError


@click.command("summary", short_help="List the layers and variables of a port, a model or a checkpoint.")
@click.argument("thing")
@input_option
@click.option("--checkpoint", metavar="PATH", help="Restored into the model, with no folder.")
@click.option("--json", type=PATH, metavar="FILE", help="Write the summaries as JSON too.")
@reference_options
def command(thing: str, inputs: tuple[str, ...], checkpoint: str | None, json: Path | None, **given: Any) -> None:
    """List the layers and variables of THING.

    THING is a port's folder (both sides), module:callable, file.py:callable, a saved model, or a checkpoint.
    """
    from dataclasses import asdict
    from json import dumps

    from portproof.app.summary import sides, table
    from portproof.atomic import refuse_foreign, write_text
    from portproof.report.console import print_blocks, text

    if json is not None:
        refuse_foreign(json, "a summary", r'\[(]\s*$|\s*\{\s*"name": [^\n]*\s*"framework": )')
    is_port = any(Path(thing, name).is_file() for name in ("reference.py", "port.py", "port.toml"))
    if is_port and (inputs or checkpoint):
        raise click.UsageError("A port's folder has its inputs and its checkpoint in port.toml.")
    with progress() as show:
        options = options_from(progress=show, **given)
        if is_port:
            results = list(sides.of_folder(Path(thing), options))
        else:
            results = [sides.of_model(thing, inputs, checkpoint, options)]
    summaries = [result for result in results if not isinstance(result, UserError)]
    for index, summary in enumerate(summaries):
        print_blocks([*[text(" ")] * index, *table.blocks(summary)])
    if json is not None:
        write_text(json, dumps([asdict(summary) for summary in summaries], indent=2) + "\n")
    if problems := [str(result) for result in results if isinstance(result, UserError)]:
        raise UserError("\n".join(problems))
