"""The errors that are the user's to mend. Any other exception is a bug in portproof."""

from portproof_shared.errors import UserError

__all__ = ["UserError"]
