"""Findings and reports as plain data, and one file a view."""
