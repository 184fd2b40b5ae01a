"""The `portproof` command. Each subcommand is a module here that defines `command`.

Those modules import only Click at the top, so that --help loads no framework.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

import portproof
from portproof.app.cli.shared import problem_text

# In the order in which --help lists them.
COMMANDS = (
    "compare",
    "fix",
    "checklist",
    "audit",
    "explain",
    "summary",
    "init",
    "lock",
    "record",
    "export",
    "convert",
    "cache",
)

INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"portproof.app.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from portproof.project.spelling import suggest

            ctx.fail(f"There is no command `{args[0]}`.{suggest(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)


@click.group("portproof", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(portproof.__version__, prog_name="portproof")
def group() -> None:
    """Prove that a PyTorch port computes and learns what its TensorFlow original does.

    Exit status: 0 if it does; 1 if there is an error that is not accepted; 2 if something could not be checked.
    """


def run(arguments: list[str] | None = None) -> int:
    """Run one command and return its exit status. A command's own return value is its status."""
    try:
        return group.main(arguments, "portproof", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return 2
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        return INTERRUPTED
    except Exception as error:
        from portproof.report.text import as_text

        click.echo(f"error: {as_text(problem_text(error))}", err=True)
        return 2


def main() -> NoReturn:
    # A CI runner cancels with SIGTERM; unwinding, as for Ctrl-C, removes what is half written.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = run()
    # Tearing down torch's modules takes half a second, and frees only what the system frees anyway.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
