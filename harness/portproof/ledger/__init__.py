"""What had to be compared, and how each comparison came out. The verdict follows from it alone."""
