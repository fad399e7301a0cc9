"""The routes that agents call, and the /api/v1 routes for nodes and GPUs."""
