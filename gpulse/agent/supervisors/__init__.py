"""Reads what Docker and systemd know about engines: each start, its output, and how it ended."""
