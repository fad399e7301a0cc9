"""Runs the rules over the fleet. Start at `evaluate.py`."""
