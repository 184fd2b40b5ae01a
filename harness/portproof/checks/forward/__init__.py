"""The architecture, weights and forward checks."""
