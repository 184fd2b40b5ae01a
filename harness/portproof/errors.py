"""The errors that are the user's to mend. Any other exception is a bug in portproof."""

from __future__ import annotations


class UserError(Exception):
    """Something could not run. The message names the cause and the remedy; no traceback is shown."""
