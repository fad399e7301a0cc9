"""Finds vLLM process trees, describes them, and gathers the evidence when one ends."""
