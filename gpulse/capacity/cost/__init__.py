"""GPU-hours and their cost, by usage class, endpoint and owner."""
