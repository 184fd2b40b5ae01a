"""The `data` check of two scripts: the batches that reach each one's model."""
