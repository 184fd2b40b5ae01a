"""portproof fix"""

from __future__ import annotations

from typing import Any

import click

from portproof.app.cli.shared import (
    options_from,
    progress,
    publish,
    reference_options,
    report_options,
    trace_option,
)

_VIEWS = ("json", "html", "markdown", "junit")


@click.command("fix", short_help="Edit the port until it passes, proving each edit.")
@click.argument("folder", metavar="FOLDER")
@click.option("--diff", "only_print", is_flag=True, help="Print the patch, and change no file.")
@report_options
@trace_option
@reference_options
def command(folder: str, only_print: bool, verbose: bool, **given: Any) -> int:
    """Edit the port's own Python in FOLDER until the gate passes, and print the diff.

    An edit is kept only if a fresh run of the edited port agrees better with the reference. The report and the exit
    status are those that `portproof compare` would give afterwards.
    """
    import contextlib
    import sys

    from portproof.app.session import repair
    from portproof.project.project import Project
    from portproof.report.outputs import Outputs
    from portproof.report.terminal import show_repair

    outputs = Outputs(**{view: given.pop(view) for view in _VIEWS})
    outputs.check()
    project = Project.from_folder(folder)
    with progress(project.name) as show:
        done = repair(project, options_from(progress=show, pictures=outputs.pictures, **given))
    if not only_print:
        done.draft.write()
    elif not sys.stdout.isatty():
        sys.stdout.flush()
        sys.stdout.buffer.write(done.draft.patch())
    # With --diff in a pipe, standard output holds the patch alone.
    is_piped = only_print and not sys.stdout.isatty()
    with contextlib.redirect_stdout(sys.stderr if is_piped else sys.stdout):
        show_repair(done.mended, "" if is_piped else done.draft.diff(), is_written=not only_print)
        return publish([done.report], outputs, verbose)
