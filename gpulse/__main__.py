"""Runs the command line as `python -m gpulse`."""

from gpulse.cli.main import main

main()
