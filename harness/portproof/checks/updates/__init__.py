"""The `updates` check: what each side's real training step minimises, and how it moves the weights."""
