"""The overview, the lists of endpoints and nodes, and search."""
