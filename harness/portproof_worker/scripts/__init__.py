"""A training script as the reference: it is watched as it runs, and its step is replayed as a side's functions."""
