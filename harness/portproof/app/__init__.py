"""The commands, the Python API, and one run from start to end."""
