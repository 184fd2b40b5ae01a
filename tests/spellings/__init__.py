"""The spelling fuzzer: a model, rewritten by identities that know nothing of how portproof maps it."""
