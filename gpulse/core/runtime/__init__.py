"""Per-process machinery: background threads, the outbound event loop and interpreter tuning."""
