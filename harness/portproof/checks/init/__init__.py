"""The set-up: what was loaded, what was initialised, in which order, and from which distribution."""
