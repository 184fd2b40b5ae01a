"""What a side computes, as plain data. Imports no framework."""
