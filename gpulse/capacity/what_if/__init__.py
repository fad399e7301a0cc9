"""Predicts what the loss of a node, or more traffic, would do to each endpoint."""
