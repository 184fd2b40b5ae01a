"""portproof audit"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from portproof.app.cli.shared import PATH, problem_text, publish, report_options


@click.command("audit", short_help="Run a PyTorch training script for a few steps, and report on it.")
@click.argument("script", type=PATH)
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]")
@click.option("--steps", type=click.IntRange(1), default=20, metavar="N", help="Stop after N optimizer steps [20].")
@report_options
def command(script: Path, arguments: tuple[str, ...], steps: int, strict: bool, verbose: bool, **views: Any) -> int:
    """Run SCRIPT, unmodified, for its first optimizer steps, and report on its set-up and its loop.

    The script really runs, and ARGS are passed on to it. Checkpoints that already exist are protected.
    """
    from portproof.report.assemble import failed
    from portproof.report.outputs import Outputs

    outputs = Outputs(**views)
    outputs.check()
    try:
        from portproof.audit.run import audit

        report = audit(script, arguments, steps, strict)
    except Exception as error:
        report = failed(str(script), problem_text(error))
    return publish([report], outputs, verbose)
