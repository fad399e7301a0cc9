"""What Docker and systemd know of engines: each start, its output, and how it ended."""
