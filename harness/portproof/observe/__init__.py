"""Running PyTorch code and watching it."""
