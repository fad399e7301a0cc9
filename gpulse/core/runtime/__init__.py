"""Per-process machinery: background threads, interpreter tuning and the identity of the machine."""
