"""Measures every page, API route, CSV and command on a simulated fleet. See `__main__`."""
