"""The `preprocessing` check."""
