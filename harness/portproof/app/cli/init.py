"""portproof init"""

from __future__ import annotations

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
@reference_options
def command(folder: Path, reference: str | None, port: str | None, inputs: tuple[str, ...], **given: Any) -> None:
    """Write reference.py, port.py and port.toml in FOLDER. Files that exist are kept.

    With no more arguments, they hold a small working pair to replace with yours. REFERENCE and PORT are each
    module:callable, file.py:callable or a saved model; the reference is run, to fill in its inputs.
    """
    from portproof.app.scaffold import files
    from portproof.atomic import write_text
    from portproof.report.text import as_line

    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder, which need not exist.")
    if reference is None and not inputs:
        texts = files.example()
    else:
        from portproof.app.scaffold.sides import files_for

        with progress(folder.name) as show:
            texts = files_for(folder.absolute(), reference, port, inputs, options_from(progress=show, **given))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Can't make the folder {folder}: {error.strerror}.") from error
    for name, text in texts.items():
        kept = (folder / name).exists()
        if not kept:
            write_text(folder / name, text)
        click.echo(f"{'Kept' if kept else 'Wrote'} {as_line(str(folder / name))}")
    todo = "Put your models in the two build() functions" if reference is None else "Write build() in port.py"
    click.echo(f"{'Run' if port else todo + ', then run'} `portproof compare {as_line(shlex.quote(str(folder)))}`.")
