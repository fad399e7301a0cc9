"""Pure functions over launch settings, memory figures and logs."""
