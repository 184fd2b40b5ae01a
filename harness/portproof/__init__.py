"""Prove that a PyTorch port computes and learns what its original does."""
