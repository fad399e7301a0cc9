"""Nodes, their GPUs and their engine processes: how nodes enrol, and how their reports are stored."""
