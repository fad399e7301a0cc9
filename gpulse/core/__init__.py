"""Access, secrets, history storage and live updates."""
