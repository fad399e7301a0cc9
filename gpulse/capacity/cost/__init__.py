"""GPU-hours and what they cost, by who held them."""
