"""What a side computes: its graph, and how to run it."""
