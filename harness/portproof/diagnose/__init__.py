"""Experiments that name a difference, one file a family."""
