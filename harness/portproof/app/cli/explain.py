"""portproof explain"""

from __future__ import annotations

import shutil

import click


@click.command("explain", short_help="Describe a cause and its fix.")
@click.argument("cause", required=False)
def command(cause: str | None) -> None:
    """Say what each framework does, how the mistake shows, and how to mend it. With no CAUSE, list them all."""
    from portproof.explain.catalogue import find
    from portproof.explain.pages import explanation, listing

    width = max(40, min(shutil.get_terminal_size().columns, 100))
    click.echo(listing(width) if cause is None else explanation(find(cause), width))
