"""Reading and editing the user's source code."""
