"""portproof init"""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

import click

from portproof.app.cli.shared import PATH, options_from, progress, reference_options
from portproof.errors import UserError


@click.command("init", short_help="Scaffold a port's folder.")
@click.argument("folder", type=PATH)
@click.argument("reference", required=False)
@click.argument("port", required=False)
@click.option("--input", "inputs", multiple=True, metavar="NAME=SHAPE[:DTYPE]", help="An input, for port.toml.")
@click.option("--scripts", is_flag=True, help="REFERENCE and PORT are command lines of training scripts.")
@reference_options
def command(
    folder: Path, reference: str | None, port: str | None, inputs: tuple[str, ...], scripts: bool, **given: Any
) -> None:
    """Write reference.py, port.py, port.toml and its schema in FOLDER. Files that exist are kept.

    With no more arguments, they hold a small working pair to replace with yours. REFERENCE and PORT are each
    module:callable, file.py:callable or a saved model; the reference is run, to fill in its inputs. A
    constructor that takes a config gets the default one, where its source names just one.
    """
    from portproof.app.scaffold import files, sides
    from portproof.atomic import write_text
    from portproof.report.text import as_line

    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder, which need not exist.")
    if scripts and (inputs or not (reference and port)):
        raise click.UsageError("--scripts takes two command lines, the reference's and the port's, and no --input.")
    todo: list[str] = []
    if scripts and reference and port:
        texts = files.for_scripts(
            sides.script_tables(Path(os.path.abspath(folder)), reference, port, options_from(**given))
        )
    else:
        with progress(folder.name) as show:
            theirs, ours, specs = sides.sides_of(
                Path(os.path.abspath(folder)), reference, port, inputs, options_from(progress=show, **given)
            )
        texts, todo = files.texts(theirs, ours, specs), [code.todo for code in (theirs, ours) if code.todo]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Can't make the folder {folder}: {error.strerror}.") from error
    for name, text in texts.items():
        kept = (folder / name).exists()
        if not kept:
            write_text(folder / name, text)
        click.echo(f"{'Kept' if kept else 'Wrote'} {as_line(str(folder / name))}")
    run = f"{'Then run' if todo else 'Run'} `portproof compare {shlex.quote(str(folder))}`."
    click.echo(as_line(". ".join([*dict.fromkeys(todo), run])))
