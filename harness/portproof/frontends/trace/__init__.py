"""Reading a trace; starting and caching the reference's worker."""
