"""The `gpulse` command line.

Server modules are imported inside the functions that use them, because Django has to be set up first, and because the
agent's distribution does not contain them.
"""
