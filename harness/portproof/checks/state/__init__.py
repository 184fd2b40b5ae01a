"""The `state` check."""
