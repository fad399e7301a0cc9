"""Finds where in the fleet a launch fits now, and how many replicas would start."""
