"""A simulated fleet and engines. They reach gpulse only through its public routes."""
