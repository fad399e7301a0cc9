"""Imports an endpoint's load history from another system, for capacity planning."""
