"""Reads, applies, exports and checks fleet.yaml."""
