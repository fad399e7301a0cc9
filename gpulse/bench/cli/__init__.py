"""The `gpulse bench` command: its flags, progress display, tables and result files."""
