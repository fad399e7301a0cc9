"""GPU-hours and their cost, by use (serving, idle, free and so on), endpoint and owner."""
