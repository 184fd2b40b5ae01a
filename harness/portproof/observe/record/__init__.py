"""Recording and replaying PyTorch."""
