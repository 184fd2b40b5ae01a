"""`python -m portproof`."""

from portproof.app.cli import main

main()
