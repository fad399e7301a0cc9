"""`gpulse doctor` for a node. `lines` is shared with the server's checks."""
