"""Events in a running program: loads, initialisers, optimizer calls."""
