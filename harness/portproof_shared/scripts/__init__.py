"""Following a training script as it runs, in either framework."""
