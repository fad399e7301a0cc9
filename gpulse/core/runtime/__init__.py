"""Per-process machinery: background threads, the outbound event loop, live updates and interpreter tuning."""
