"""The errors that are the user's to mend, in both processes. Any other exception is a bug in portproof."""


class UserError(Exception):
    """Something could not run. The message names the cause and the remedy; no traceback is shown."""
