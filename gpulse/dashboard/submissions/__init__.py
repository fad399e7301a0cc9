"""Safeguards for every form: it takes effect once, overwrites no concurrent change, and survives a new sign-in."""
