"""Seeded pairs of a Keras reference and its PyTorch port, correct or with one planted fault."""
