"""A training script as the port: it is watched as it runs, and its step is replayed as a side's functions."""
