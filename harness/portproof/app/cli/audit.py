"""portproof audit"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from portproof.app.cli.shared import problem_text, publish, report_options
from portproof.errors import UserError


@click.command("audit", short_help="Run a PyTorch training script for a few steps, and report on it.")
@click.argument("words", nargs=-1, metavar="SCRIPT [-- ARGS]")
@click.option("-m", "module", metavar="MODULE", help="In place of SCRIPT, run this as `python -m` would.")
@click.option("--steps", type=click.IntRange(1), default=20, metavar="N", help="Stop after N optimizer steps [20].")
@click.option("--unprotected", is_flag=True, help="Let the script change your files, as it would on its own.")
@report_options
def command(
    words: tuple[str, ...], module: str | None, steps: int, unprotected: bool, strict: bool, verbose: bool, **views: Any
) -> int:
    """Run SCRIPT, unmodified, for its first optimizer steps, and report on its set-up and its loop.

    The script really runs, and ARGS are passed on to it. What it writes goes to scratch space.
    """
    from portproof.audit.launch import audit_safely
    from portproof.report.assemble import failed
    from portproof.report.outputs import Outputs

    if not (module or words):
        raise click.UsageError("Name a SCRIPT, or a module with -m.")
    outputs = Outputs(**views)
    outputs.check()
    try:
        if not module and not Path(words[0]).is_file():
            raise UserError(f"There is no file {words[0]}. Give the path of a PyTorch training script.")
        report = audit_safely(("-m", module, *words) if module else words, steps, strict, unprotected)
    except Exception as error:
        report = failed(module or words[0], problem_text(error))
    return publish([report], outputs, verbose)
