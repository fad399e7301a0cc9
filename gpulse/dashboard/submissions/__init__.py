"""What holds for every form: it takes effect once, overwrites nothing unseen, and survives signing in again."""
