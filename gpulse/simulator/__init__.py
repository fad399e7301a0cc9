"""A simulated fleet and engines for the demo and the tests. They reach gpulse only through its public routes."""
