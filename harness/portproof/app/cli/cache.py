"""portproof cache"""

from __future__ import annotations

import time

import click


@click.command("cache", short_help="Show or clear the cache of traces.")
@click.argument("action", type=click.Choice(["show", "clear", "dir"]), default="show")
@click.option("--clear", is_flag=True, help="The same as `portproof cache clear`.")
def command(action: str, clear: bool) -> None:
    """Show the cached traces, clear them, or print the cache's folder.

    PORTPROOF_CACHE sets the folder, and PORTPROOF_CACHE_GB its limit.
    """
    from portproof.frontends.trace import cache
    from portproof.report.text import as_line, counted, size_text

    if action == "dir":
        click.echo(cache.folder())
        return
    entries = cache.entries()
    held = f"{counted(len(entries), 'trace')}, {size_text(sum(entry.size for entry in entries))}"
    if clear or action == "clear":
        cache.clear()
        click.echo(f"Removed {held}, from {cache.folder()}")
        return
    click.echo(f"{cache.folder()}: {held} of at most {size_text(cache.limit())}")
    for entry in entries:
        manifest = entry.manifest()
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        about = f"{manifest.get('reference', '(damaged)')} in {manifest.get('folder', entry.path)}"
        click.echo(f"  {used}  {size_text(entry.size):>9}  {as_line(about)}")
