"""The node agent and the report that it sends."""
