"""Ports that run in time steps, held to a reference that runs once."""
