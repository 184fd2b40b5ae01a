"""What several commands have in common: groups of options, progress, and the way to a report."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from portproof.errors import UserError

if TYPE_CHECKING:
    from portproof.project.options import Options
    from portproof.project.project import Project
    from portproof.report.outputs import Outputs
    from portproof.report.report import Report

PATH = click.Path(path_type=Path, readable=False)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _together(*decorators: _Decorator) -> _Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


# The keyword arguments of Outputs, and `strict` and `verbose`.
report_options = _together(
    click.option("--json", type=PATH, metavar="FILE", help="Write the report as JSON."),
    click.option("--html", type=PATH, metavar="FILE", help="Write it as one HTML page."),
    click.option("--markdown", type=PATH, metavar="FILE", help="Write it as Markdown, for a pull request."),
    click.option("--junit", type=PATH, metavar="FILE", help="Write it as JUnit XML."),
    click.option("--strict", is_flag=True, help="Fail on warnings too."),
    click.option("-v", "--verbose", is_flag=True, help="Show every layer, not only those that differ."),
)

# How the reference is run. Pass the values on to `options_from`.
reference_options = _together(
    click.option("--reference-python", metavar="PATH", help="The interpreter that runs the reference."),
    click.option("--seed", type=click.IntRange(0, 2**31 - 1), metavar="N", help="Seed of inputs and probes [0]."),
    click.option("--no-cache", is_flag=True, help="Neither use nor fill the cache of traces."),
    click.option(
        "--timeout",
        type=click.FloatRange(0, 1e6, min_open=True),
        metavar="SECONDS",
        help="Limit for the reference [1800].",
    ),
    click.option("--trust-model-code", is_flag=True, help="Allow loading that runs code stored in a model file."),
    click.option(
        "--unprotected", is_flag=True, help="Run training scripts outside the sandbox: they may change files."
    ),
)
trace_option = click.option("--trace", type=PATH, metavar="FILE", help="Use this stored trace; needs no TensorFlow.")
input_option = click.option(
    "--input", "inputs", multiple=True, metavar="NAME=SHAPE[:DTYPE]", help="An input, with no folder."
)
device_option = click.option("--device", metavar="DEVICE", help="Where the port runs, such as cuda [cpu].")


def options_from(no_cache: bool = False, checks: str | None = None, **given: Any) -> Options:
    """Options from the command line's values; those left out keep their defaults."""
    from portproof.project.options import Options, chosen_checks

    stated = {name: value for name, value in given.items() if value is not None}
    return Options(cache=not no_cache, checks=chosen_checks(checks), **stated)


@contextmanager
def progress(label: str = "") -> Iterator[Callable[[str], None]]:
    """A line that says what is being done, on a terminal only. Yields the function for Options.progress."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield lambda stage: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from portproof.report.text import as_line

    columns = SpinnerColumn("line"), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(file=sys.stderr)  # the real one: the user's code runs with another
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False, refresh_per_second=4
    ) as display:
        task = display.add_task(as_line(label), total=None)
        yield lambda stage: display.update(task, description=as_line(f"{label}: {stage}" if label else stage))


def problem_text(error: Exception) -> str:
    """A user's mistake as it is worded; anything else with its traceback, as our bug."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Reduce the batch or the input size, or run fewer checks with --checks."
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return f"Can't write {error.filename or 'a file'}: {error.strerror}. Free some space, or set TMPDIR."
    if isinstance(error, PermissionError) and error.filename:
        return f"Can't use {error.filename}: {error.strerror}. Check its permissions and those of its folders."
    import traceback

    return (
        "This is a bug in portproof, not in your code. Please report it with this traceback.\n"
        + "".join(traceback.format_exception(error)).rstrip()
    )


def report_on(name: str, load: Callable[[], Project], locked: bool = False, **given: Any) -> Report:
    """Verify one project, with progress. Whatever goes wrong gives a report; `given` is as for `options_from`."""
    from portproof.app.session import verify
    from portproof.report.assemble import failed

    if locked:
        from portproof.app.lock import verify_locked as verify

    stages = ["Starting"]
    try:
        with progress(name) as show:

            def note(stage: str) -> None:
                stages.append(stage)
                show(stage)

            return verify(load(), options_from(progress=note, **given))
    except KeyboardInterrupt:
        click.echo(f"Stopped at: {stages[-1]}.", err=True)
        raise
    except Exception as error:
        return failed(name, problem_text(error))


def publish(reports: Sequence[Report], outputs: Outputs, verbose: bool = False, as_checklist: bool = False) -> int:
    """Write the files and print the reports, so that a failure of either leaves the other. Returns the status."""
    from portproof.report.report import exit_status
    from portproof.report.terminal import show, show_checklist

    try:
        outputs.write(reports)
    finally:
        try:
            if as_checklist:
                show_checklist(reports[0])
            else:
                show(reports, verbose)
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return exit_status(reports)


def names_a_side(text: str) -> bool:
    """As against a port's folder."""
    path = Path(text)
    if path.is_dir():
        return not any((path / name).exists() for name in ("port.py", "reference.py")) and any(
            path.glob("saved_model.pb*")
        )
    return path.exists() or bool(path.suffix) or ":" in text.removeprefix(path.drive)
