"""Trying edits on the port's source, and keeping those that a fresh run proves."""
