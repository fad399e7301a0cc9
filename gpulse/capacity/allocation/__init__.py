"""GPU allocation: what each GPU of the fleet is doing, and for whom."""
