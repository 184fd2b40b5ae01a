"""Where a reference comes from: a worker, a stored trace, or PyTorch code."""
