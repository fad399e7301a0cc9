"""Links each replica to the engine process that serves it, and so to its node and GPUs."""
