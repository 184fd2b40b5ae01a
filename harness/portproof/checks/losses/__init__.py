"""The losses and gradients checks."""
