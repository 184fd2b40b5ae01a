"""The `loop` check of two scripts: what happens between their steps."""
