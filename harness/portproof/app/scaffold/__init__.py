"""The files that `portproof init` writes."""
