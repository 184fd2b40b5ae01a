"""Pairing weights and tensors of the two sides by dataflow and value."""
