"""What each cause means and how to mend it, as text that needs no framework."""
